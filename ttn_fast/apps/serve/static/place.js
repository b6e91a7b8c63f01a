// The scroll position and the keyboard's focus, kept for each list that Back or a reload may return to.

import { $ } from "./dom.js";

const cardOf = (key, within) => [...within.querySelectorAll(".card")].find((card) => card.dataset.key === key);

history.scrollRestoration = "manual"; // the results come later than the browser would scroll

// Not in the history entry, since a change to that cancels a step back that is under way.
export function keep(view) {
  try {
    sessionStorage.setItem(`place ${view.visit}`, JSON.stringify([scrollY, document.activeElement.dataset.key]));
  } catch {} // a browser that blocks cookies blocks this too
}

function kept(view) {
  try {
    return JSON.parse(sessionStorage.getItem(`place ${view.visit}`)) ?? [];
  } catch {
    return [];
  }
}

/** If the link that led here is gone, the keyboard goes on from the heading. */
export function restore(view, isFirstView) {
  const [scroll = 0, focus] = kept(view);
  const isLost = !isFirstView && !document.activeElement.closest("header, #choices, dialog[open]");
  scrollTo(0, scroll);
  (cardOf(focus, $("#results")) ?? (isLost ? $("#status") : undefined))?.focus({ preventScroll: true });
}

/** On the card of the last picture or article that was looked at, which need not be the one that was clicked. */
export function focusOnClosed(before, view) {
  const closed = !view.picture && ["picture", "article"].find((name) => before?.[name] && !view[name]);
  if (closed) cardOf(`${closed} ${before[closed]}`, view.article ? $("#reader") : $("#results"))?.focus();
}
