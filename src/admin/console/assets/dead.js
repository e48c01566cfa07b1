// Dead letters. Reading them hides them from other readers for a moment, so this view does not poll.

import { get, post } from "./api.js";
import { act, ask, badge, button, byId, code, empty, fieldsOf, fill, h, onSubmit, problem } from "./dom.js";
import { age, count, counted, indented } from "./format.js";

const form = byId("dead-form");
let searches = 0;

onSubmit(form, search);
form.elements.queue.onchange = search;

export function open({ queues }, query) {
  const fullest = queues.reduce((most, queue) => (queue.dead > most.dead ? queue : most));
  fill(form.elements.queue, queues.map(({ name }) => h("option", { value: name }, name)));
  form.elements.queue.value = (queues.find(({ name }) => name === query.get("queue")) ?? fullest).name;
  search();
}

async function search() {
  const selection = Object.fromEntries(Object.entries(fieldsOf(form)).filter(([, value]) => value));
  const turn = ++searches;
  const slow = setTimeout(() => turn === searches && fill(byId("letters"), empty("Reading the dead letters…")), 500);
  const content = await get("dead", selection).then((found) => list(selection, found), (error) => problem(error.message));
  clearTimeout(slow);
  if (turn === searches) fill(byId("letters"), content);
}

async function replay(selection) {
  await act(async () => `Replayed ${counted((await post("dead/replay", selection)).replayed, "dead letter")}.`);
  await search();
}

async function purge(selection, what) {
  if (!(await ask(`Delete ${what} for good?`, "Delete"))) return;
  await act(async () => `Deleted ${counted((await post("dead/purge", selection)).deleted, "dead letter")}.`);
  await search();
}

function list(selection, { letters, total, examined }) {
  if (total === 0) return empty(`${selection.queue} has no dead letters. A job comes here when it is rejected or runs out of attempts.`);
  if (letters.length === 0) return empty(`No match in the oldest ${count(examined)} of ${counted(total, "dead letter")}.`);
  // The limit keeps an action to what the operator was told of, however many have died since.
  const limit = Object.keys(selection).length > 1 ? letters.length : total;
  const all = { ...selection, limit };
  const what = `${counted(limit, "dead letter")} of ${selection.queue}`;
  const scope = limit === total ? `all ${count(limit)}` : `these ${count(limit)}`;
  const summary = h("div", { class: "bar" },
    h("span", { class: "faint" }, `Showing ${count(letters.length)} of ${counted(total, "dead letter")}`),
    limit > 1 && h("div", { class: "actions" },
      button(`Replay ${scope}`, async () => (await ask(`Replay ${what}?`, "Replay")) && replay(all)),
      button(`Delete ${scope}`, () => purge(all, what))));
  return [summary, ...letters.map((letter) => card(letter, { queue: selection.queue, fingerprint: letter.fingerprint, limit: 1 }))];
}

function card(letter, selection) {
  const { job, id, body, routing_key, headers, properties } = letter;
  const ago = Date.now() - Date.parse(letter.died_at);
  const title = letter.body_truncated ? `The start of the payload, which has ${count(letter.body_bytes)} bytes` : "Payload";
  return h("article", { class: "letter", "data-key": letter.fingerprint },
    h("div", { class: "bar" },
      h("b", {}, job ?? "no job"),
      code(id ?? "no id"),
      badge("bad", letter.reason),
      h("small", { title: letter.died_at ?? "" }, counted(letter.attempts, "attempt"), Number.isFinite(ago) && `, ${age(ago)} ago`),
      h("div", { class: "actions" },
        letter.reason !== "headers" && button("Replay", () => replay(selection)),
        button("Delete", () => purge(selection, `the dead letter of ${job ?? "the message"} ${id ?? ""}`)))),
    h("pre", { class: "error" }, letter.error),
    h("details", {},
      h("summary", {}, code(body.slice(0, 200) || "(empty body)")),
      h("h3", {}, title),
      h("pre", {}, indented(body)),
      h("h3", {}, "Message"),
      h("pre", {}, JSON.stringify({ routing_key, headers, properties }, null, 2))));
}
