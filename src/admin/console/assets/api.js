// Calls to the API. Paths are relative, so that a proxy may serve the console under a prefix.

import { parseExact } from "./format.js";

const TOKEN = "leasehold-token";

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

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

/** The answer's JSON as text. It may take as long as a reading of many letters does. */
export const getText = (path, query = {}, options = {}) => call(`${path}?${new URLSearchParams(query)}`, options);

/** For an answer that holds users' numbers, which must keep every digit. */
export const getExact = (path, query) => getText(path, query).then(parseExact);

/** For what is polled, where a connection that has stalled must make way for a new one. */
export const get = (path, query) => getText(path, query, { signal: AbortSignal.timeout(10_000) }).then(JSON.parse);

export const post = (path, request) =>
  call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request) })
    .then(JSON.parse);
