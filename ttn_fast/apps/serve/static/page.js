// Keeps the page in step with its address. Every action changes the address, and `render` does the rest.

import * as address from "./address.js";
import * as api from "./api.js";
import * as controls from "./controls.js";
import * as files from "./files.js";
import * as notices from "./notices.js";
import * as place from "./place.js";
import * as query from "./query.js";
import * as reader from "./reader.js";
import * as results from "./results.js";
import * as viewer from "./viewer.js";

let pending;
let drawn; // the view whose results are on the page

/** Options for a request that the next action cancels. */
function newRequest(file) {
  pending?.abort();
  pending = new AbortController();
  const onProgress = (sent) => {
    if (sent < 1) notices.progress(`Sending ${file.name}…`, sent);
    else notices.progress(`Looking at ${file.name}… The first picture takes some seconds, while the model loads.`);
  };
  return { signal: pending.signal, onProgress };
}

async function render(answer) {
  const [before, view] = [drawn, address.current()];
  const request = newRequest(view.file);
  const isNew = !results.areOf(view);
  if (before) place.keep(before);
  controls.draw(view);
  try {
    if (isNew) await drawResults(view, answer, request);
    else results.keepLength();
    await drawDialogs(view, request);
    notices.clear();
  } catch (failure) {
    if (!request.signal.aborted) drawFailure(view, failure);
    return;
  }
  drawn = view;
  if (isNew) place.restore(view, !before);
  else place.focusOnClosed(before, view);
}

async function drawResults(view, answer, request) {
  if (!view.picture) viewer.close();
  reader.close();
  if (!answer) notices.progress("Searching…");
  answer ??= await results.load(view, request);
  query.draw(view, answer);
  results.draw(view, answer);
}

async function drawDialogs(view, request) {
  let article = view.article && reader.article();
  if (view.article && String(article?.row) !== view.article) {
    notices.progress("Opening the article…");
    article = await api.article(view.article, ["joint", "topics"].includes(view.by) ? undefined : view.text, request);
  }
  const hits = article ? article.pictures : results.hits("images");
  const hit = view.picture && (hits.find(({ row }) => String(row) === view.picture) ?? (await api.picture(view.picture, request)));

  if (!hit || (article && !reader.isOpen())) viewer.close(); // the one that opens last is on top
  if (article) reader.open(view, article);
  else reader.close();
  if (hit) viewer.open(view, hit, hits, !article && results.hasMore() ? results.more : undefined);
}

function drawFailure(view, failure) {
  const { article, picture } = view;
  address.amend({ article: undefined, picture: undefined, isOver: undefined });
  viewer.close();
  reader.close();
  if (!results.areOf(view)) {
    query.draw(view);
    results.clear();
    drawn = undefined;
  }
  notices.error(failure, () => address.replace({ article, picture }));
}

/** The address changes only once the picture has proved usable, so a bad one costs no results. */
async function searchByFile(file) {
  const view = { ...address.choices(address.current()), file, uploadedAt: Date.now() };
  const request = newRequest(file);
  request.onProgress(0);
  await results.load(view, request).then(
    (answer) => address.go(view, answer),
    (failure) => notices.error(failure, () => searchByFile(file)),
  );
}

async function start() {
  try {
    await api.loadIndex();
  } catch (failure) {
    return notices.error(failure, start);
  }
  controls.start();
  files.listen(searchByFile);
  address.listen(render);
  addEventListener("pagehide", () => drawn && place.keep(drawn));
  await render();
}

start();
