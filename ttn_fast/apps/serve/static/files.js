// A picture that is chosen, dropped or pasted, and the reasons not to send one.

import { Failure, index } from "./api.js";
import { $ } from "./dom.js";
import * as notices from "./notices.js";

async function objection(files, isFolder) {
  const [file] = files;
  const most = index.limits.upload_bytes;
  if (files.length > 1) return `Those are ${files.length} files. Search by one picture at a time.`;
  if (isFolder) return `${file.name} is a folder. Drop one picture from it, or add it to the index with ttn embed.`;
  if (file.type === "application/pdf") return `${file.name} is a PDF, not a picture. Paste a screenshot of the figure.`;
  if (file.type.startsWith("video/")) return `${file.name} is a video, not a picture. Paste a screenshot of the moment.`;
  if (file.size > most) return `${file.name} is over ${most / 1e6} MB. Use a smaller copy.`;
  // A request whose file cannot be read fails just as if the server were away.
  const start = await file.slice(0, 1).arrayBuffer().catch(() => undefined);
  if (!start) return `${file.name} cannot be read. It may have been moved, or be a folder.`;
  return start.byteLength ? undefined : `${file.name} is empty.`;
}

export function listen(onPicture) {
  async function take(files, isFolder) {
    if (!files.length || $("dialog[open]")) return;
    const why = await objection(files, isFolder);
    if (why) notices.error(new Failure(why));
    else onPicture(files[0]);
  }
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");

  $("#choose").onclick = () => $("#file").click();
  $("#file").onchange = ({ target }) => {
    take([...target.files]);
    target.value = "";
  };
  // Word processors copy text together with a picture of it.
  document.onpaste = ({ clipboardData }) => clipboardData.getData("text/plain") || take([...clipboardData.files]);
  document.ondragover = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondragleave = (event) => event.relatedTarget || document.body.classList.remove("dropping");
  document.ondrop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dropping");
    const { files, items } = event.dataTransfer;
    take([...files], [...items].some((item) => item.webkitGetAsEntry()?.isDirectory));
  };
}
