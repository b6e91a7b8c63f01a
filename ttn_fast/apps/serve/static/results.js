// The list of results, which grows a page at a time and says where it ends.

import * as address from "./address.js";
import { Failure, index, search } from "./api.js";
import { articleCard, pictureCard, retryThumbnails } from "./cards.js";
import { $ } from "./dom.js";
import { NOUNS, counted } from "./wording.js";

const PAGE = 24;

let list = { hits: [] }; // with its `view`, its `kind`, how many were `asked` for, and whether it `hasMore`

export const hits = (kind) => (list.kind === kind ? list.hits : []);
export const hasMore = () => Boolean(list.hasMore);
export const areOf = (view) => Boolean(list.view) && address.searchKey(list.view) === address.searchKey(view);

const capped = (count) => Math.min(count, index.limits.k);
const wanted = (view) => capped(Math.max(Number.parseInt(view.shown) || 0, PAGE));

// Each request asks for one result more than is shown, to learn whether there are any.
export const load = (view, options) => search(view, 0, capped(wanted(view) + 1), options);

export function draw(view, answer) {
  list = { view, kind: view.find ?? "images", hits: [], asked: 0 };
  $("#results").className = list.kind;
  $("#results").replaceChildren();
  append(answer.results, wanted(view));
}

export function clear() {
  list = { hits: [] };
  $("#results").replaceChildren();
  drawFoot("");
}

function append(results, asked) {
  const room = asked - list.asked;
  const known = new Set(list.hits.map(({ row }) => row)); // an approximate search may rank a longer list otherwise
  const fresh = results.slice(0, room).filter(({ row }) => !known.has(row));
  Object.assign(list, { asked, hasMore: results.length > room });
  list.hits.push(...fresh);
  keepLength();
  $("#results").append(...fresh.map(list.kind === "images" ? pictureCard : articleCard));
  drawFoot(list.hasMore ? "" : ending(results.length >= room && asked === index.limits.k));
}

/** Puts the list's length into the address. */
export const keepLength = () => address.amend({ shown: list.asked > PAGE ? list.asked : undefined });

function ending(isAtLimit) {
  const things = counted(list.hits.length, NOUNS[list.kind]);
  if (isAtLimit) return `These are the first ${things}, the most that one list shows. For others, change the words or the folder.`;
  return list.hits.length ? `That is all: ${things}.` : "Nothing was found. Try other words or other choices.";
}

function drawFoot(text, hasFailed = false) {
  $("#end").textContent = text;
  $("#end").classList.toggle("failed", hasFailed);
  $("#more").hidden = !list.hasMore;
  $("#more").textContent = hasFailed ? "Try again" : "Show more";
}

/** Resolves to the cause, if it fails. The results that are there stay. */
export function more() {
  const growing = list;
  const asked = capped(list.asked + PAGE);
  const isWanted = () => growing === list && areOf(address.current());

  async function grow() {
    try {
      const { results } = await search(list.view, list.asked, capped(asked + 1));
      if (isWanted()) append(results, asked);
      retryThumbnails();
    } catch (failure) {
      if (!(failure instanceof Failure)) throw failure;
      if (isWanted()) drawFoot(failure.message, true);
      return failure.message;
    } finally {
      growing.pending = undefined;
      $("#more").ariaBusy = "false";
    }
  }

  $("#more").ariaBusy = "true";
  return (list.pending ??= grow());
}

$("#more").onclick = async () => {
  const [before, count] = [list, list.hits.length];
  const hasFailed = await more();
  const isStillThere = list === before && [$("#more"), document.body].includes(document.activeElement);
  if (!hasFailed && isStillThere) ($("#results").children[count]?.firstElementChild ?? $("#end")).focus({ preventScroll: true });
};
