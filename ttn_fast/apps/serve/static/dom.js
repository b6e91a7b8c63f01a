// Whatever comes from the index or the visitor goes into the page as text, never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Replaces its content, and hides it if there is none. */
export function fill(target, ...children) {
  target.replaceChildren(...children.filter(Boolean));
  target.hidden = !target.hasChildNodes();
}

const marked = (piece, number) => (number % 2 ? element("mark", {}, piece) : piece);

/** The server cuts a text into pieces, of which every second one matches the query. */
export const withMarks = (pieces) => pieces.map(marked);

export function paragraphs(pieces) {
  const lines = [[]];
  for (const [number, piece] of pieces.entries()) {
    const [first, ...others] = piece.split("\n");
    lines.at(-1).push(marked(first, number));
    for (const line of others) lines.push([marked(line, number)]);
  }
  return lines.map((line) => element("p", { dir: "auto" }, ...line)).filter((line) => line.textContent.trim());
}

/** The rows of a <dl>, for the facts that are known. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return known.flatMap(([name, value]) => [element("dt", {}, name), element("dd", { dir: "auto" }, value)]);
}

/** Nothing, unless it is a web address. */
export function linkOut(address) {
  if (!/^https?:\/\//i.test(address)) return undefined;
  return element("a", { href: address, target: "_blank", rel: "noreferrer" }, address.replace(/^https?:\/\//i, ""));
}
