// The view: what is searched for, how many results are shown, and which article or picture is open over them.
// It lives in the address. The history entry adds an uploaded `file`, a number for this `visit` to the list, and
// whether the view `isOver` that of the entry before.

import { element } from "./dom.js";

const SEARCH = ["text", "row", "of", "find", "by", "layer", "folder"];
const IN_ADDRESS = [...SEARCH, "shown", "article", "picture"];

let onChange;

export function current() {
  const given = [...new URLSearchParams(location.search)].filter(([name, value]) => IN_ADDRESS.includes(name) && value);
  return { ...history.state, ...Object.fromEntries(given) };
}

/** Two views with the same key have the same results. */
export const searchKey = (view) => JSON.stringify([...SEARCH, "uploadedAt"].map((name) => view[name]));

/** What stays chosen from one query to the next. */
export const choices = ({ find, by, layer, folder }) => ({ find, by, layer, folder });

function href(view) {
  const search = new URLSearchParams(IN_ADDRESS.filter((name) => view[name]).map((name) => [name, view[name]]));
  return `./${String(search) && "?"}${search}`;
}

const state = ({ file, uploadedAt, isOver, visit = Date.now() }) => ({ file, uploadedAt, isOver, visit });

/** Changes this history entry, and draws nothing. */
export function amend(changes) {
  const view = { ...current(), ...changes };
  history.replaceState(state(view), "", href(view));
}

export function replace(changes) {
  amend(changes);
  onChange();
}

/** `answer` spares a request, if the caller already has it. */
export function go(view, answer) {
  const isRepeated = href(view) === href(current()) && searchKey(view) === searchKey(current());
  if (!isRepeated) history.pushState(state(view), "", href(view));
  onChange(answer);
}

/** Closes the "article" or the "picture", as Back would if it was opened here. */
export const close = (name) => (current().isOver ? history.back() : replace({ [name]: undefined }));

function follow(anchor, target) {
  anchor.href = href(target());
  anchor.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(target());
  };
  return anchor;
}

export const linkTo = (view, anchor) => follow(anchor, () => view);
export const textLink = (text, view, className = "") => linkTo(view, element("a", { className }, text));

/** A link that opens an article or a picture over the view. */
export const linkOver = (changes, anchor) => follow(anchor, () => ({ ...current(), ...changes, isOver: true }));

export function listen(listener) {
  onChange = listener;
  amend({}); // which numbers the first visit
  addEventListener("popstate", () => onChange());
}
