// Calls the console's API. Paths are relative, so that a proxy may serve the console under a prefix.

import { parseWithAllDigits } from "./format.js";

const TOKEN_KEY = "leasehold-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

// A header can hold only ASCII. Every valid token is ASCII, so replacing other characters never spoils one.
export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.trim().replace(/[^ -~]/g, "?"));

async function call(path, { headers = {}, ...options }) {
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`;
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("The replica that serves this page does not answer. It may have stopped, or the tunnel to it closed.");
  });
  if (response.ok) return response.text();
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, error ?? `The console answered ${response.status}.`);
}

/** Gets a response's JSON as text. There is no timeout, as reading many letters can take long. */
export const getText = (path, query = {}, options = {}) => call(`${path}?${new URLSearchParams(query)}`, options);

/** Gets a response that holds users' numbers, which must keep every digit. */
export const getWithAllDigits = (path, query) => getText(path, query).then(parseWithAllDigits);

/** Gets a response that is polled for. The timeout lets a new connection replace one that has stalled. */
export const get = (path, query) => getText(path, query, { signal: AbortSignal.timeout(10_000) }).then(JSON.parse);

export const post = (path, request) =>
  call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request) })
    .then(JSON.parse);
