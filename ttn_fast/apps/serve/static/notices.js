// Progress and errors, which hang below the search box and leave the rest of the page in use.

import { Failure } from "./api.js";
import { $ } from "./dom.js";

/** Without a `fraction`, the bar only shows that work goes on. */
export function progress(text, fraction) {
  clear();
  $("#progress").hidden = false;
  $("#progress span").textContent = text;
  if (fraction === undefined) $("progress").removeAttribute("value");
  else $("progress").value = fraction;
}

export function error(failure, retry) {
  if (failure.name === "AbortError") return;
  if (!(failure instanceof Failure)) throw failure;
  clear();
  $("#error").hidden = false;
  $("#error p").textContent = failure.message;
  $("#retry").hidden = !failure.mayPass;
  $("#retry").onclick = () => retry();
}

export function clear() {
  $("#progress").hidden = $("#error").hidden = true;
}

$("#dismiss").onclick = clear;
