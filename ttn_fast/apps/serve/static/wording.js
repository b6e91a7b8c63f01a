// Numbers, times and pictures' names, as people read them.

export const NOUNS = { images: "picture", articles: "article" };

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const fileName = (hit) => hit.name.split(/[\\/]/).pop();
export const shortened = (text, most) => ([...text].length > most ? `${[...text].slice(0, most).join("")}…` : text);

export function clock(seconds) {
  const time = new Date(seconds * 1000).toISOString().slice(14, 21).replace(/\.0$/, "");
  return seconds < 3600 ? time.replace(/^0/, "") : `${Math.floor(seconds / 3600)}:${time}`;
}
