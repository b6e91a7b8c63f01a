// Requests to the server.

/** Its message is for the visitor. If it `mayPass`, the same request is worth another try. */
export class Failure extends Error {
  constructor(message, mayPass = false) {
    super(message);
    this.mayPass = mayPass;
  }
}

const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value !== undefined));

// XMLHttpRequest, as `fetch` does not tell how much of an upload has been sent.
function ask(path, { signal, file, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.onload = () => (request.status === 200 && request.response ? resolve(request.response) : reject(refusal(request, file)));
    request.onerror = () => reject(new Failure("The server does not answer. Is ttn serve still running?", true));
    request.onabort = () => reject(signal.reason);
    if (file) request.upload.onprogress = ({ loaded, total }) => onProgress?.(loaded / total);
    signal?.addEventListener("abort", () => request.abort());
    request.open(file ? "POST" : "GET", path);
    request.send(file);
  });
}

function refusal({ status, response }, file) {
  if (status === 401) return new Failure("The server has a new token. Open the address that ttn serve printed.", true);
  if (response?.cause) return new Failure(`${file.name} ${response.cause}`);
  return response?.error ? new Failure(response.error) : new Failure(`The server failed, with status ${status}.`, true);
}

export const index = {};
export const loadIndex = async () => Object.assign(index, await ask("api/index"));
export const folders = async () => (await ask("api/folders")).folders;

/** The results from `start` up to `k`. Without a query, they are a sample. */
export function search({ text, row, of, file, find, by, layer, folder }, start, k, options) {
  const list = { find, folder, start, k, explain: true };
  if (file) return ask(`api/search?${query({ layer, ...list })}`, { file, ...options });
  if (text) return ask(`api/search?${query({ text, by, ...list })}`, options);
  if (row) return ask(`api/search?${query({ row, of, layer, ...list })}`, options);
  return ask(`api/sample?${query(list)}`, options);
}

export const article = (row, text, options) => ask(`api/articles/${encodeURIComponent(row)}?${query({ text })}`, options);
export const picture = async (row, options) => (await search({ row }, 0, 1, options)).query;

export const pictureUrl = (row, size) => `pictures/${row}.jpg${size ? `?size=${size}` : ""}`;
export const videoUrl = ({ row, time }) => `videos/${row}#t=${time}`;
