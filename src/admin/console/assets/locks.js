// Locks: who holds each, and who waits for them.

import { get } from "./api.js";
import { badge, byId, code, empty, fill, h, hint, link, problem, table } from "./dom.js";
import { age, count, replicaName } from "./format.js";

const TONES = { write: "warn", read: "calm", limit: "faint" };
const prefix = byId("lock-prefix");

export async function render({ replicas }) {
  prefix.oninput = () => render({ replicas });
  const asked = prefix.value;
  const content = await get("locks", { prefix: asked }).then((answer) => list(answer, replicas), (error) => problem(error.message));
  if (asked === prefix.value) fill(byId("lock-list"), content);
}

function list({ locks, total }, replicas) {
  if (total === 0) return empty(`No ${prefix.value ? "such " : ""}lock is held or waited for right now.`);
  const party = ({ job, id, mode, age_ms, session }) => {
    const replica = replicas.find((replica) => replica.id === session);
    const detail = h("small", {}, age(age_ms), replica && ` on ${replicaName(replica)}`);
    return h("li", {}, badge(TONES[mode], mode), " ", code(`${job} ${id}`), " ", detail);
  };
  const parties = (shown, all, none) =>
    all === 0
      ? h("span", { class: "faint" }, none)
      : h("ul", {}, shown.map(party), all > shown.length && h("li", { class: "faint" }, `and ${count(all - shown.length)} more`));
  const name = ({ kind, key }) => (kind === "key" ? link("state", { key }, code(key)) : [code(key), " ", badge("faint", kind)]);
  const rows = table(locks, (lock) => `${lock.kind} ${lock.key}`, [
    ["Key", name],
    ["Held by", (lock) => parties(lock.holders, lock.held_by, lock.kind === "limit" ? "its rate" : "kept for the first in line")],
    ["Waiting for them, in order", (lock) => parties(lock.waiters, lock.awaited_by, "nobody")],
  ]);
  return [rows, total > locks.length && hint(`The first ${locks.length} of ${count(total)}.`)];
}
