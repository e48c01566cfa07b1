/** JSON that is written exactly or not at all, and read without rounding its integers. */

import { randomUUID } from "node:crypto";

const STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;
const STRING_OR_NUMBER = new RegExp(String.raw`${STRING}|-?\d[\d.eE+-]*`, "g");
const TOKEN = new RegExp(String.raw`${STRING}|[[\]{}]|[^"[\]{},\s]+`, "g");
/** Every integer of 2^53 or more matches this, and a fence does not. */
const LONG_DIGITS = /\d{17}|9\d{15}/;

/** Node 20's JSON functions cannot pass a bigint, so it goes through them as a string that begins with this. */
const BIGINT_PREFIX = randomUUID();
const BIGINT_STRING = new RegExp(String.raw`"${BIGINT_PREFIX}(-?\d+)"`, "g");

/** Throws for a value that `JSON.stringify` would turn into `null` or `{}` without a word. */
function refuseLossy(_key: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw new TypeError(`JSON has no ${value}`);
  }
  if (value instanceof Map || value instanceof Set || value instanceof Promise) {
    throw new TypeError(`JSON has no ${value.constructor.name}`);
  }
  return value;
}

function markBigInt(value: unknown): unknown {
  return typeof value === "bigint" ? `${BIGINT_PREFIX}${value}` : value;
}

/** `what` names the value in the error, if it cannot be JSON. */
export function toJson(what: string, value: unknown, replacer = refuseLossy): string {
  try {
    return JSON.stringify(value, replacer) ?? "null";
  } catch (cause) {
    throw new TypeError(`${what} cannot be JSON: ${(cause as Error).message}`, { cause });
  }
}

/** As `toJson`, but it writes a bigint as an integer, which `parseExact` reads back. */
export function toExactJson(what: string, value: unknown): string {
  const text = toJson(what, value, (key, each) => markBigInt(refuseLossy(key, each)));
  return text.replace(BIGINT_STRING, "$1");
}

/** Text that differs whenever the value does. It takes all that `parseExact` gives, even Infinity for `1e999`. */
export function fingerprint(what: string, value: unknown): string {
  return toJson(what, value, (key, each) =>
    each === Infinity || each === -Infinity ? `${BIGINT_PREFIX}${each}` : markBigInt(refuseLossy(key, each)),
  );
}

export function mayHaveBigIntegers(text: string): boolean {
  return LONG_DIGITS.test(text);
}

/** As `JSON.parse`, but an integer that a number cannot hold becomes a bigint. */
export function parseExact(text: string): unknown {
  if (!mayHaveBigIntegers(text)) return JSON.parse(text);
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${BIGINT_PREFIX}${token}"` : token,
  );
  return JSON.parse(marked, (_key, value: unknown) =>
    typeof value === "string" && value.startsWith(BIGINT_PREFIX)
      ? BigInt(value.slice(BIGINT_PREFIX.length))
      : value,
  );
}

/** Returns the text of the value that begins at `start` in valid JSON. */
export function valueAt(text: string, start: number): string {
  let depth = 0;
  TOKEN.lastIndex = start;
  do {
    const token = TOKEN.exec(text)?.[0];
    if (token === undefined) throw new SyntaxError("the JSON ends too soon");
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
  } while (depth > 0);
  return text.slice(start, TOKEN.lastIndex);
}

/** Writes a field that is added to an object's text, or nothing if it has no value. */
export function field(name: string, json: string | undefined): string {
  return json === undefined ? "" : `,"${name}":${json}`;
}
