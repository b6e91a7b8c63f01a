// The search box, and the choices below it.

import * as address from "./address.js";
import { folders, index } from "./api.js";
import { $, fill } from "./dom.js";
import { counted } from "./wording.js";

const WAYS = { words: "words", joint: "meaning", topics: "topics" };
const LAYERS = { joint: "meaning", prob: "topics" };

const { find, by, layer, folder } = $("#choices").elements;
let knownFolders = [];
let drawnKey;

export function start() {
  $("#name").textContent = index.name;
  $("#about").textContent = [
    counted(index.images, "picture"),
    index.articles && counted(index.articles, "article"),
    index.pretrained && `on the pretrained backbone ${index.pretrained}`,
  ].filter(Boolean).join(" · ");
  $("#find").hidden = !index.articles;
  $("#text").maxLength = index.limits.text_characters;
  if (matchMedia("(max-width: 30rem)").matches) $("#text").placeholder = "Words or a picture";
  if (index.why_no_text) {
    $("#text").disabled = $("#submit").hidden = true;
    $("#text").placeholder = "Choose a picture";
    fill($("#no-text"), `Words cannot search here. ${index.why_no_text}`);
  }

  $("#search").onsubmit = (event) => {
    event.preventDefault();
    address.go({ ...address.choices(address.current()), text: typed() });
  };
  $("#choices").onchange = ({ target }) => choose(target.name, target.value);
  document.onkeydown = (event) => {
    if (event.key !== "/" || event.target.closest("input[type=search], select, dialog")) return;
    event.preventDefault();
    $("#text").select();
  };
  folders().then(
    (found) => {
      knownFolders = found;
      drawChoices(address.current());
    },
    () => {}, // the search reports a server that is away
  );
}

const typed = () => $("#text").value.trim() || undefined;

/** Words in the box are the query, even before Enter. Without any, a picture stays the query. */
function choose(name, value) {
  const view = address.current();
  const { row, of, file, uploadedAt } = view;
  const chosen = { ...address.choices(view), [name]: value || undefined };
  if (name === "find") chosen.layer = undefined;
  if (!index.by[chosen.find ?? "images"]?.includes(chosen.by)) chosen.by = undefined;
  address.go({ ...chosen, ...(typed() ? { text: typed() } : { row, of, file, uploadedAt }) });
}

/** Opening or closing a result leaves what is being typed. */
export function draw(view) {
  if (drawnKey === address.searchKey(view)) return;
  drawnKey = address.searchKey(view);
  $("#text").value = view.text ?? "";
  address.linkTo({ find: view.find }, $("#home"));
  drawChoices(view);
}

function drawChoices(view) {
  const kind = view.find ?? "images";
  const isByRow = Boolean(view.file || view.row);
  find.value = kind;
  offer(by, view.by, isByRow ? [] : ways(index.by[kind] ?? []));
  const layers = isByRow && kind === "images" && view.of !== "articles" ? index.layers : [];
  offer(layer, view.layer, layers.map((name) => new Option(LAYERS[name] ?? `layer ${name}`, name)));
  const listed = knownFolders.map(({ name, images }) => new Option(`${name} (${images.toLocaleString("en")})`, name));
  const isListed = !view.folder || knownFolders.some(({ name }) => name === view.folder);
  offer(folder, view.folder, [new Option("all", ""), ...listed, ...(isListed ? [] : [new Option(view.folder, view.folder)])]);
  $("#choices").hidden = false;
}

/** The default comes first: the words together with the model's best way, as far as the index has them. */
function ways(names) {
  const isFused = names[0] === "words" && names.length > 1;
  const each = names.map((name) => new Option(WAYS[name], name));
  return isFused ? [new Option(`words and ${WAYS[names[1]]}`, ""), ...each] : each;
}

function offer(select, value, options) {
  select.replaceChildren(...options);
  select.selectedIndex = Math.max(options.findIndex((option) => option.value === value), 0);
  select.parentElement.hidden = options.length < 2;
}
