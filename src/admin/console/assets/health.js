// The line at the top of the page. It says what is wrong, and how old the figures are once they are stale.

import { byId, fill, h, hasHiddenNewRows } from "./dom.js";
import { age, counted } from "./format.js";

/**
 * Figures this old are stale. A replica answers within 3 s even if a server is silent, and is asked again 1 s later.
 */
const STALE_MS = 5000;

// `at` is when `status` came, or the page was loaded. It is null once the user is signed out.
let current = { status: null, at: performance.now(), error: null };

export const showStatus = (status) => show({ status, at: performance.now(), error: null });
export const showError = (error) => show({ ...current, error });
export const showSignedOut = (why) => show({ status: null, at: null, error: why });

/** Returns the line's CSS class and its sentences. */
function summarize({ status, at, error }) {
  if (at === null) return ["bad", [error]];
  const ageMs = performance.now() - at;
  if (error || ageMs > STALE_MS) {
    const why = error ?? "The replica that serves this page does not answer.";
    return ["stale", [status ? `Out of date by ${age(ageMs)}. ${why}` : why]];
  }
  if (!status) return ["faint", ["Connecting…"]];
  if (status.problems.length > 0) return ["bad", status.problems];
  const ready = status.replicas.filter((replica) => replica.ready).length;
  const tone = ready < status.replicas.length ? "warn" : "good";
  return [tone, [`${ready} of ${counted(status.replicas.length, "replica")} ready`]];
}

function show(latest) {
  current = latest;
  const [tone, lines] = summarize(current);
  const more = lines.length > 1 ? `${lines.length} problems: ` : "";
  // A list with buttons holds back its new rows while the pointer is on it, so that no button moves under a click.
  const held = hasHiddenNewRows() ? " · New rows wait until the pointer leaves the list." : "";
  byId("health").className = tone;
  document.body.classList.toggle("stale", tone === "stale");
  fill(byId("verdict"), new Text(more + lines[0] + held));
  fill(byId("problems"), lines.map((line) => h("li", {}, line)));
}

setInterval(() => show(current), 500);
