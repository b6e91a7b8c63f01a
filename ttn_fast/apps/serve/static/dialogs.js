// What the viewer and the reader share: each is open exactly while the address names it.

import * as address from "./address.js";
import { $ } from "./dom.js";

export function bindToAddress(dialog, name) {
  $(".close", dialog).onclick = () => dialog.close();
  dialog.onmousedown = ({ target }) => target === dialog && dialog.close(); // the backdrop
  dialog.onclose = () => !dialog.open && address.current()[name] && address.close(name);
}

export const action = (label, view, className = "") => address.textLink(label, view, `button ${className}`);
