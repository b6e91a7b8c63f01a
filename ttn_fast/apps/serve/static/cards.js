// One result in a list. Each is a single link, so that Tab goes from one result to the next.

import { linkOver } from "./address.js";
import { pictureUrl } from "./api.js";
import { $, element, fill, fromTemplate, withMarks } from "./dom.js";
import { clock, fileName } from "./wording.js";

function thumbnail(row) {
  const image = element("img", { loading: "lazy", alt: "", draggable: false, src: pictureUrl(row) });
  image.onload = image.onerror = ({ type }) => image.parentNode.classList.toggle("gone", type === "error");
  return image;
}

/** Those that failed may have done so only because the server was away. */
export function retryThumbnails() {
  for (const image of document.querySelectorAll(".gone img")) image.src = image.getAttribute("src");
}

function card(kind, hit) {
  const item = fromTemplate(`#${kind}-card`);
  linkOver({ [kind]: String(hit.row) }, $("a", item)).dataset.key = `${kind} ${hit.row}`;
  fill($("h3", item), ...withMarks(hit.marked.title));
  fill($(".snippet", item), ...withMarks(hit.marked.snippet));
  fill($(".reason", item), hit.reason);
  return item;
}

export function pictureCard(hit) {
  const item = card("picture", hit);
  if ($("h3", item).hidden && $(".snippet", item).hidden) fill($("h3", item), fileName(hit));
  fill($("time", item), hit.time !== undefined && clock(hit.time));
  $(".frame", item).prepend(thumbnail(hit.row));
  return item;
}

export function articleCard(hit) {
  const item = card("article", hit);
  const others = hit.picture_count - hit.previews.length;
  const frames = hit.previews.map((row) => element("div", { className: "frame" }, thumbnail(row)));
  fill($(".source", item), [hit.source, $("h3", item).hidden && hit.name].filter(Boolean).join(" · "));
  fill($(".previews", item), ...frames, others && element("span", { className: "note" }, `+${others}`));
  return item;
}
