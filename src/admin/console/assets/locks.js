// The view of locks, which shows who holds each lock and who waits for it.

import { get } from "./api.js";
import { badge, byId, code, empty, fill, h, hint, link, problem, table } from "./dom.js";
import { age, count, replicaName } from "./format.js";
import { currentAddress, replaceQuery, requestTracker } from "./address.js";

/** The colour of a request's badge, by the mode in which it asks for the lock. */
const TONES = { write: "warn", read: "calm", limit: "faint" };
const prefix = byId("lock-prefix");
const beginRequest = requestTracker();
/** The address for which a request is under way, so that a poll does not start a second one. */
let pendingAddress = null;

export function open(_, query) {
  prefix.value = query.get("prefix") ?? "";
  pendingAddress = null;
}

export async function render({ replicas }) {
  prefix.oninput = () => {
    replaceQuery({ prefix: prefix.value });
    render({ replicas });
  };
  if (pendingAddress === location.hash) return;
  pendingAddress = location.hash;
  // With `all`, the prefix is one whole key, and every job that waits for it is listed.
  const [isLatest, query] = [beginRequest(), { prefix: prefix.value, all: currentAddress().query.has("all") }];
  const content = await get("locks", query).then((answer) => list(answer, replicas), (error) => problem(error.message));
  if (!isLatest()) return;
  pendingAddress = null;
  fill(byId("lock-list"), content);
}

function list({ locks, total }, replicas) {
  if (total === 0) return empty(`No ${prefix.value ? "such " : ""}lock is held or waited for right now.`);
  const requestItem = ({ job, id, mode, age_ms, session }) => {
    const replica = replicas.find((replica) => replica.id === session);
    const detail = h("small", {}, age(age_ms), replica && ` on ${replicaName(replica)}`);
    const name = code(`${job} ${id}`);
    // A name in brackets, such as "(client)", is not a job's, and has no page to link to.
    return h("li", {}, badge(TONES[mode], mode), " ", job.startsWith("(") ? name : link("job", { job, id }, name), " ", detail);
  };
  // `shown` is the first few of `all` requests, and `none` is the text for when there are none.
  const requestList = ({ kind, key }, shown, all, none) => {
    if (all === 0) return h("span", { class: "faint" }, none);
    const more = `and ${count(all - shown.length)} more`;
    const rest = h("li", { class: "faint" }, kind === "key" ? link("locks", { prefix: key, all: true }, more) : more);
    return h("ul", {}, shown.map(requestItem), all > shown.length && rest);
  };
  const name = ({ kind, key }) => (kind === "key" ? link("state", { key }, code(key)) : [code(key), " ", badge("faint", kind)]);
  const rows = table(locks, (lock) => `${lock.kind} ${lock.key}`, [
    ["Key", name],
    // A lock with no holder is listed because somebody waits for it. If it is a limit, its rate holds them back.
    ["Held by", (lock) => requestList(lock, lock.holders, lock.held_by, lock.kind === "limit" ? "its rate" : "kept for the first in line")],
    ["Waiting, in order", (lock) => requestList(lock, lock.waiters, lock.awaited_by, "nobody")],
  ]);
  return [rows, total > locks.length && hint(`The first ${locks.length} of ${count(total)}.`)];
}
