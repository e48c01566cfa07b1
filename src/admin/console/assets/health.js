// The line at the top, which says what is wrong, and how old the figures are once they are stale.

import { byId, fill, h, isHoldingBack } from "./dom.js";
import { age, counted } from "./format.js";

/** A replica answers within three seconds even while a server is silent, and is asked a second later. */
const STALE_MS = 5000;

let known = { status: null, at: performance.now(), refusal: null };

export const noteStatus = (status) => show({ status, at: performance.now(), refusal: null });
export const noteRefusal = (refusal) => show({ ...known, refusal });
export const noteSignedOut = (why) => show({ status: null, at: null, refusal: why });

function verdict({ status, at, refusal }) {
  if (at === null) return ["bad", [refusal]];
  const old = performance.now() - at;
  if (refusal || old > STALE_MS) {
    const why = refusal ?? "The replica that serves this page does not answer.";
    return ["stale", [status ? `Out of date by ${age(old)}. ${why}` : why]];
  }
  if (!status) return ["faint", ["Connecting…"]];
  if (status.problems.length > 0) return ["bad", status.problems];
  const ready = status.replicas.filter((replica) => replica.ready).length;
  const tone = ready < status.replicas.length ? "warn" : "good";
  return [tone, [`${ready} of ${counted(status.replicas.length, "replica")} ready`]];
}

function show(latest) {
  known = latest;
  const [tone, lines] = verdict(known);
  const more = lines.length > 1 ? `${lines.length} problems: ` : "";
  const held = isHoldingBack() ? " · New rows wait until the pointer leaves the list." : "";
  byId("health").className = tone;
  document.body.classList.toggle("stale", tone === "stale");
  fill(byId("verdict"), new Text(more + lines[0] + held));
  fill(byId("problems"), lines.map((line) => h("li", {}, line)));
}

setInterval(() => show(known), 500);
