// One job, wherever it is.

import { getExact } from "./api.js";
import { badge, button, byId, code, empty, fill, h, hint, link, problem } from "./dom.js";
import { age, counted, written } from "./format.js";
import { cancel, undo } from "./jobs.js";
import { go, turns } from "./place.js";

const TONES = { running: "good", waiting: "calm", delayed: "warn", dead: "bad", done: "good", parent: "calm", cancelled: "faint" };
const begin = turns();

export async function open({ queues }, query) {
  const wanted = { job: query.get("job") ?? "", id: query.get("id") ?? "" };
  const queue = queues.find(({ jobs }) => jobs.includes(wanted.job))?.name;
  const isLatest = begin();
  for (const name of ["job", "id"]) byId("find-form").elements[name].value = wanted[name];
  fill(byId("job-title"), new Text(`${wanted.job} `), code(wanted.id));
  fill(byId("sightings"), empty("Asking the replicas…"));
  // Reading the broker can take a while, so what Redis knows is shown first.
  for (const quick of [true, false]) {
    const shown = await getExact("job", { ...wanted, quick }).then((seen) => sightings(seen, queue, quick), (error) => problem(error.message));
    if (!isLatest()) return;
    fill(byId("sightings"), shown);
  }
}

function sightings({ job, id, found, unsearched, remember_ms }, queue, quick) {
  const done = remember_ms ? `have been done more than ${age(remember_ms)} ago` : "be done, as this job has no `remember`";
  const row = (sighting) =>
    h("div", { class: "letter", "data-key": sighting.state },
      h("div", { class: "bar" }, badge(TONES[sighting.state], sighting.state), DETAILS[sighting.state](sighting, { job, id }, queue)),
      sighting.error && h("pre", { class: "error" }, sighting.error),
      sighting.state === "done" && h("pre", { class: "error" }, written(sighting.result)));
  return [
    ...found.map(row),
    !quick && found.length === 0 && empty(`Not seen. It may still be ready in its queue, never have been sent, or ${done}.`),
    ...unsearched.map((part) => problem(`Not searched: ${part}.`)),
    hint(quick ? "Reading the delayed jobs and the dead letters…" : `As of ${new Date().toLocaleTimeString()}.`),
  ];
}

const action = (text, run, job) => h("div", { class: "actions" }, button(text, async () => (await run(job)) && go("job", job)));

function blockers(behind) {
  const each = ({ key, job, id, halted }) =>
    h("span", {}, "for ", link("locks", { prefix: key }, code(key)), " behind ", link("job", { job, id }, code(`${job} ${id}`)), halted && ", which is dead");
  return behind.length > 0 ? behind.map(each) : [h("span", {}, "for a slot, its rate or its handler")];
}

const DETAILS = {
  running: ({ replica, attempt, age_ms }, job) => [`on ${replica} for ${age(age_ms)}, attempt ${attempt}`, action("Cancel", cancel, job)],
  waiting: ({ replica, age_ms, behind }, job) =>
    [replica ? `on ${replica} for ${age(age_ms)}, ` : "in order, ", ...blockers(behind), action("Cancel", cancel, job)],
  delayed: ({ at, attempts, reason, letter }, _, queue) =>
    [`${at ? `until ${at}, ` : ""}attempt ${attempts + 1} is next (${reason})`, link("delayed", { queue, letter }, "Open")],
  dead: ({ at, attempts, reason, letter }, _, queue) =>
    [`${at ? `since ${at}, ` : ""}${reason} after ${counted(attempts, "attempt")}`, link("dead", { queue, letter }, "Open")],
  done: ({ at }) => `${at ? `at ${at}, ` : ""}with the result`,
  parent: ({ children, ended, outcomes, finished }) => {
    const counts = Object.entries(outcomes).map(([outcome, number]) => `, ${number} ${outcome}`).join("");
    const then = finished ? "has ended" : ended < children ? "waits for the rest" : "is enqueued, running or dead";
    return [h("progress", { max: children || 1, value: children ? ended : 1 }), `${ended} of ${children} children have ended${counts}; its “then” job ${then}`];
  },
  cancelled: ({ age_ms }, job) => [`${age(age_ms)} ago, so it is dropped when it arrives`, action("Undo", undo, job)],
};
