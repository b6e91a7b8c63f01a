// One article to read, with its pictures.

import { choices } from "./address.js";
import { index } from "./api.js";
import { pictureCard } from "./cards.js";
import { action, bindToAddress } from "./dialogs.js";
import { $, facts, fill, linkOut, paragraphs, withMarks } from "./dom.js";
import { counted } from "./wording.js";

const dialog = $("#reader");
let shown;

export const isOpen = () => dialog.open;
export const article = () => shown;

export function close() {
  shown = undefined;
  dialog.close();
}

export function open(view, article) {
  if (article !== shown) draw(view, article);
  if (!dialog.open) dialog.showModal();
  if (article !== shown) $("article", dialog).scrollTop = 0;
  shown = article;
}

function draw(view, { row, name, marked, source, url, pictures, picture_count, has_text }) {
  const like = { ...choices(view), row: String(row), of: "articles", layer: undefined };
  fill($("h2", dialog), ...withMarks(marked.title.some(Boolean) ? marked.title : [name]));
  fill($("dl", dialog), ...facts({ File: source, Page: linkOut(url) }));
  fill($(".actions", dialog), ...(index.article_layers.length ? [
    action("More like this", { ...like, find: "articles" }, "primary"),
    action("Pictures that suit it", { ...like, find: undefined }),
  ] : []));
  fill($("ol", dialog), ...pictures.map((hit) => pictureCard({ ...hit, reason: "", marked: { ...hit.marked, title: [] } })));
  fill($("article > .note", dialog), [
    picture_count > pictures.length && `These are the first ${pictures.length} of its ${counted(picture_count, "picture")}.`,
    !has_text && "The whole text cannot be shown. Its corpus has moved or changed, or the index is from ttn-fast 0.1.",
  ].filter(Boolean).join(" "));
  fill($(".prose", dialog), ...paragraphs(marked.text));
  $("#next-match").hidden = !$(".prose mark", dialog);
}

bindToAddress(dialog, "article");
$("#next-match").onclick = () => {
  const marks = [...dialog.querySelectorAll(".prose mark")];
  const last = $("mark[aria-current]", dialog);
  const next = marks[(marks.indexOf(last) + 1) % marks.length];
  last?.removeAttribute("aria-current");
  next.ariaCurrent = "true";
  next.scrollIntoView({ block: "center" });
};
