// One picture, whole and large, beside all that is known of it. A video's frame is shown in its video.

import * as address from "./address.js";
import { pictureUrl, videoUrl } from "./api.js";
import { action, bindToAddress } from "./dialogs.js";
import { $, element, facts, fill, linkOut, paragraphs, withMarks } from "./dom.js";
import { clock, fileName } from "./wording.js";

const SWIPE = 60; // pixels

const dialog = $("#viewer");
let shown; // the `hit`, the `hits` that it is among, and a way to load `more` of those, if there are any

export function close() {
  shown = undefined;
  $("#media").replaceChildren(); // which stops a video
  dialog.close();
}

export function open(view, hit, hits, more) {
  const place = hits.indexOf(hit);
  shown = { hit, hits, more };
  $("#position").textContent = place < 0 ? "" : `${place + 1} of ${hits.length}${more ? "+" : ""}`;
  $("#trouble").textContent = "";
  $("#previous").ariaDisabled = place <= 0;
  $("#next").ariaDisabled = place < 0 || (place === hits.length - 1 && !more);
  $("#media").replaceChildren(hit.time === undefined ? still(hit) : video(hit));
  drawAbout(view, hit);
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement)) $(".close", dialog).focus();
  $("aside", dialog).scrollTop = dialog.scrollTop = 0;
}

/** The thumbnail, which the browser already has, stands in until the large picture has come. */
function still(hit) {
  const image = element("img", { alt: hit.caption?.split("\n")[0] ?? fileName(hit), src: pictureUrl(hit.row) });
  const large = element("img", { src: pictureUrl(hit.row, "large") });
  large.onload = () => (image.src = large.src);
  large.onerror = () => {
    if (!image.isConnected) return;
    image.hidden = image.complete && !image.naturalWidth;
    $("#trouble").textContent = "This picture cannot be read now. Its file has moved or changed, or the server is away.";
  };
  return image;
}

function video(hit) {
  const player = element("video", { controls: true, playsInline: true, preload: "auto", src: videoUrl(hit) });
  function showFrame() {
    if (!player.isConnected) return;
    player.replaceWith(still(hit));
    $("#trouble").textContent = `The video cannot be played here. This is its frame at ${clock(hit.time)}.`;
  }
  player.onerror = showFrame;
  player.onloadedmetadata = () => player.videoWidth || showFrame(); // it knows only the sound's codec
  return player;
}

function drawAbout(view, hit) {
  const chosen = { ...address.choices(view), find: undefined };
  const title = hit.marked.title.join("");
  const folder = hit.time === undefined ? hit.name.split("/").slice(0, -1).join("/") : hit.name;
  const toArticle = (link) => address.linkOver({ article: String(hit.article), picture: undefined }, link);

  fill($("h2", dialog), ...(title ? withMarks(hit.marked.title) : [!hit.caption && fileName(hit)]));
  fill($(".prose", dialog), ...paragraphs(hit.marked.caption));
  fill(
    $(".actions", dialog),
    action("More like this", { ...chosen, row: String(hit.row) }, "primary"),
    hit.article !== undefined && toArticle(element("a", { className: "button" }, "Read the article")),
  );
  const fullSize = element("a", { href: pictureUrl(hit.row, "large"), target: "_blank", title: "Open it alone" }, fileName(hit));
  fill($("dl", dialog), ...facts({
    Match: hit.reason,
    File: fullSize,
    Moment: hit.time !== undefined && clock(hit.time),
    [hit.time === undefined ? "Folder" : "Video"]: folder && address.textLink(folder, { ...chosen, folder }),
    "Article’s file": hit.source,
    "Article’s page": linkOut(hit.url),
    Artist: hit.artist,
    Licence: hit.license,
    Source: linkOut(hit.image_url),
  }));
}

async function step(by) {
  const from = shown;
  const place = from.hits.indexOf(from.hit) + by;
  if (!from.hits.includes(from.hit)) return;
  const why = place === from.hits.length && (await from.more?.());
  if (from !== shown) return;
  if (why) $("#trouble").textContent = why;
  else if (from.hits[place]) address.replace({ picture: String(from.hits[place].row) });
}

bindToAddress(dialog, "picture");
$("#previous").onclick = () => step(-1);
$("#next").onclick = () => step(1);
dialog.onkeydown = ({ key, target, altKey, metaKey }) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (by && !altKey && !metaKey && target.tagName !== "VIDEO") step(by); // those go back and forth, or seek
};

let touch;
$("#media").addEventListener("touchstart", ({ touches, target }) => {
  const isSwipe = touches.length === 1 && visualViewport.scale === 1 && target.tagName !== "VIDEO";
  touch = isSwipe ? touches[0] : undefined;
}, { passive: true });
$("#media").addEventListener("touchend", ({ changedTouches: [end] }) => {
  const [across, down] = touch ? [touch.clientX - end.clientX, touch.clientY - end.clientY] : [0, 0];
  if (Math.abs(across) > Math.max(SWIPE, Math.abs(down))) step(Math.sign(across));
});
