// The view: what is searched for, how many results are shown, and which article or picture is open over them.
// It lives in the address. What cannot (an uploaded file, the scroll position, the focus) lives in the history entry.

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

const state = ({ file, uploadedAt, isOver, scroll, focus }) => ({ file, uploadedAt, isOver, scroll, focus });

/** Changes this history entry, and draws nothing. */
export function amend(changes) {
  const view = { ...current(), ...changes };
  history.replaceState(state(view), "", href(view));
}

export function replace(changes) {
  amend(changes);
  onChange();
}

const keepPlace = () => amend({ scroll: scrollY, focus: document.activeElement.dataset.key });

/** `answer` spares a request, if the caller already has it. */
export function go(view, answer) {
  keepPlace();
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
export const linkOver = (changes, anchor) => follow(anchor, () => ({ ...current(), ...changes, isOver: true, scroll: scrollY }));

export function listen(listener) {
  let timer;
  onChange = listener;
  history.scrollRestoration = "manual"; // the results come later than the browser would scroll
  addEventListener("popstate", () => onChange());
  for (const type of ["scroll", "focusin"]) {
    addEventListener(type, () => {
      clearTimeout(timer); // browsers limit how often the history may change
      timer = setTimeout(keepPlace, 300);
    });
  }
}
