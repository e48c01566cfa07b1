// Formats numbers, times and JSON for display.

export const sum = (items, of) => items.reduce((total, item) => total + (of(item) ?? 0), 0);
export const count = (number) => number?.toLocaleString("en") ?? "?";
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const replicaName = (replica) => `${replica.host}/${replica.pid}`;

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 });
export const rate = (perSecond) => `${short.format(perSecond)}/s`;
export const latency = (seconds) =>
  seconds < 1 ? `${Number((seconds * 1000).toPrecision(2))}ms` : `${Number(seconds.toPrecision(2))}s`;

export function age(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days > 0) return `${days}d ${hours % 24}h`;
  if (hours > 0) return `${hours}h ${minutes % 60}m`;
  if (minutes > 0) return `${minutes}m ${seconds % 60}s`;
  return seconds > 0 ? `${seconds}s` : `${Math.max(milliseconds, 0)}ms`;
}

/** Indents JSON token by token, because parsing would round its numbers. Text that is not JSON is returned as it is. */
export function indented(json) {
  try {
    JSON.parse(json);
  } catch {
    return json;
  }
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(Math.min(depth, 20));
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (["{", "[", ","].includes(token)) return token + newline();
    if (["}", "]"].includes(token)) return newline() + token;
    return token === ":" ? ": " : token.trim();
  });
}

/**
 * `parseWithAllDigits` wraps a number that JavaScript would change in an object with this key. The NUL keeps it apart
 * from the keys of real data: no header's name holds one, and a payload's keys hardly ever do.
 */
const DIGITS = "\0digits";

/** Parses JSON so that `stringifyWithAllDigits` gives each number back with all its digits. */
export const parseWithAllDigits = (json) =>
  JSON.parse(json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g, (token) =>
    token[0] === '"' || String(Number(token)) === token ? token : JSON.stringify({ [DIGITS]: token })));

export const stringifyWithAllDigits = (value, indent = 2) =>
  JSON.stringify(value, null, indent).replace(/\{\s*"\\u0000digits":\s*"([\d.eE+-]+)"\s*\}/g, "$1");
