// Calls to the API. Paths are relative, so that a proxy may serve the console under a prefix.

const TOKEN = "leasehold-token";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

// A header holds only ASCII, as every right token does.
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/[^ -~]/g, "?"));

async function call(path, { headers = {}, ...options }) {
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("The replica that serves this page does not answer. It may have stopped, or the tunnel to it closed.");
  });
  if (response.ok) return response.text();
  const { error } = await response.json().catch(() => ({}));
  throw new Refused(response.status, error ?? `The console answered ${response.status}.`);
}

/** The answer's JSON as text, so that its numbers keep every digit. */
export const getText = (path, query = {}) =>
  call(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(60_000) });

export const get = (path, query) => getText(path, query).then(JSON.parse);

export const post = (path, request) =>
  call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request) })
    .then(JSON.parse);
