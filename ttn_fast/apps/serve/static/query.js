// The heading over the results: what was searched for, and how it was understood.

import { choices, linkOver, textLink } from "./address.js";
import { index, pictureUrl } from "./api.js";
import { $, element, fill } from "./dom.js";
import { clock, fileName, shortened } from "./wording.js";

const picture = $("#query-picture img");
picture.onerror = () => ($("#query-picture").hidden = true); // such as a TIFF, which only the server reads

function heading(view, about) {
  const things = view.find === "articles" ? "Articles" : "Pictures";
  const place = view.folder ? ` in ${view.folder}` : "";
  if (!about) return `${things}${place}, in random order`;
  if (view.text) return `${things}${place} for “${shortened(view.text, 120)}”`;
  const relation = (view.find ?? "images") === (view.of ?? "images") ? "like" : "that suit";
  const name = view.file?.name ?? (about.marked.title.join("") || fileName(about));
  return `${things}${place} ${relation} “${name}”${about.time === undefined ? "" : ` at ${clock(about.time)}`}`;
}

function drawPicture(view, about) {
  const link = $("#query-picture");
  URL.revokeObjectURL(picture.src);
  link.hidden = !about || !(view.file || (about.row !== undefined && view.of !== "articles"));
  link.removeAttribute("href");
  link.onclick = null;
  if (link.hidden) return;
  picture.src = view.file ? URL.createObjectURL(view.file) : pictureUrl(about.row);
  if (!view.file) linkOver({ picture: String(about.row) }, link);
}

/** Without an `answer`, the search has failed. */
export function draw(view, answer) {
  const about = answer?.query;
  const chip = (label, text = label) => textLink(label, { ...choices(view), text });
  const chips = (target, label, links = []) => fill(target, links.length && element("span", {}, label), ...links);

  function topicChip({ topic, weight, words }) {
    const link = Object.assign(chip(words.join(", "), words.join(" ")), { title: `Topic ${topic}` });
    link.append(" ", element("data", { value: weight }, `${Math.round(100 * weight)}%`));
    return link;
  }

  $("#status").textContent = answer ? heading(view, about) : "";
  document.title = [about && $("#status").textContent, index.name, "ttn-fast"].filter(Boolean).join(" · ");
  drawPicture(view, about);
  fill($("#query-note"), [
    about?.marked?.snippet.join(""),
    about?.ignored.length && `Ignored as unknown: ${about.ignored.join(", ")}.`,
    answer?.approximate && "The search is approximate.",
  ].filter(Boolean).join(" "));
  chips($("#suggestion"), "Did you mean", about?.suggestion ? [chip(about.suggestion)] : []);
  chips($("#examples"), "Try", about ? [] : index.examples.map((text) => chip(text)));
  if (about?.topics.length) chips($("#meaning"), "Topics", about.topics.map(topicChip));
  else chips($("#meaning"), "Nearest words", about?.words.map((word) => chip(word)));
}
