// Locks: who holds each, and who waits for them.

import { get } from "./api.js";
import { badge, byId, code, empty, fill, h, hint, link, problem, table } from "./dom.js";
import { age, count, replicaName } from "./format.js";
import { amend, place, turns } from "./place.js";

const TONES = { write: "warn", read: "calm", limit: "faint" };
const prefix = byId("lock-prefix");
const begin = turns();
/** The address whose locks are being read. */
let reading = null;

export function open(_, query) {
  prefix.value = query.get("prefix") ?? "";
  reading = null;
}

export async function render({ replicas }) {
  prefix.oninput = () => {
    amend({ prefix: prefix.value });
    render({ replicas });
  };
  if (reading === location.hash) return;
  reading = location.hash;
  const [isLatest, query] = [begin(), { prefix: prefix.value, all: place().query.has("all") }];
  const content = await get("locks", query).then((answer) => list(answer, replicas), (error) => problem(error.message));
  if (!isLatest()) return;
  reading = null;
  fill(byId("lock-list"), content);
}

function list({ locks, total }, replicas) {
  if (total === 0) return empty(`No ${prefix.value ? "such " : ""}lock is held or waited for right now.`);
  const party = ({ job, id, mode, age_ms, session }) => {
    const replica = replicas.find((replica) => replica.id === session);
    const detail = h("small", {}, age(age_ms), replica && ` on ${replicaName(replica)}`);
    const name = code(`${job} ${id}`);
    return h("li", {}, badge(TONES[mode], mode), " ", job.startsWith("(") ? name : link("job", { job, id }, name), " ", detail);
  };
  const parties = ({ kind, key }, shown, all, none) => {
    if (all === 0) return h("span", { class: "faint" }, none);
    const more = `and ${count(all - shown.length)} more`;
    const rest = h("li", { class: "faint" }, kind === "key" ? link("locks", { prefix: key, all: true }, more) : more);
    return h("ul", {}, shown.map(party), all > shown.length && rest);
  };
  const name = ({ kind, key }) => (kind === "key" ? link("state", { key }, code(key)) : [code(key), " ", badge("faint", kind)]);
  const rows = table(locks, (lock) => `${lock.kind} ${lock.key}`, [
    ["Key", name],
    ["Held by", (lock) => parties(lock, lock.holders, lock.held_by, lock.kind === "limit" ? "its rate" : "kept for the first in line")],
    ["Waiting, in order", (lock) => parties(lock, lock.waiters, lock.awaited_by, "nobody")],
  ]);
  return [rows, total > locks.length && hint(`The first ${locks.length} of ${count(total)}.`)];
}
