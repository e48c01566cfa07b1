// The view that finds one job by its id, and shows everywhere that it is found.

import { getWithAllDigits } from "./api.js";
import { badge, button, byId, code, empty, fill, h, hint, link, problem } from "./dom.js";
import { age, counted, stringifyWithAllDigits } from "./format.js";
import { cancel, showProgress, undo } from "./jobs.js";
import { navigate, requestTracker } from "./address.js";

const TONES = { running: "good", waiting: "calm", unsent: "calm", delayed: "warn", dead: "bad", done: "good", parent: "calm", cancelled: "faint" };
const beginRequest = requestTracker();

export async function open({ queues }, query) {
  const wanted = { job: query.get("job") ?? "", id: query.get("id") ?? "" };
  const queue = queues.find(({ jobs }) => jobs.includes(wanted.job))?.name;
  const isLatest = beginRequest();
  for (const name of ["job", "id"]) byId("find-form").elements[name].value = wanted[name];
  fill(byId("job-title"), new Text(`${wanted.job} `), code(wanted.id));
  fill(byId("sightings"), empty("Asking the replicas…"));
  // Reading the broker can take a while, so a `quick` request, which skips its letters, is shown first.
  for (const quick of [true, false]) {
    const shown = await getWithAllDigits("job", { ...wanted, quick })
      .then((result) => locations(result, queue, quick), (error) => problem(error.message));
    if (!isLatest()) return;
    fill(byId("sightings"), shown);
  }
}

function locations({ job, id, found, checkpoint, unsearched, remember_ms }, queue, quick) {
  const done = remember_ms ? `have been done more than ${age(remember_ms)} ago` : "be done, as this job has no `remember`";
  const row = (jobLocation) =>
    h("div", { class: "letter", "data-key": jobLocation.state },
      h("div", { class: "bar" }, badge(TONES[jobLocation.state], jobLocation.state), DETAILS[jobLocation.state](jobLocation, { job, id }, queue)),
      jobLocation.error && h("pre", { class: "error" }, jobLocation.error),
      jobLocation.state === "done" && h("pre", { class: "error" }, stringifyWithAllDigits(jobLocation.result)));
  return [
    ...found.map(row),
    checkpoint && savedCheckpoint(checkpoint),
    !quick && found.length === 0 && empty(`Not seen. It may still be ready in its queue, never have been sent, or ${done}.`),
    ...unsearched.map((part) => problem(`Not searched: ${part}.`)),
    hint(quick ? "Reading the delayed jobs and the dead letters…" : `As of ${new Date().toLocaleTimeString()}.`),
  ];
}

const savedCheckpoint = ({ at, value, progress }) =>
  h("div", { class: "letter", "data-key": "saved" },
    h("div", { class: "bar" }, badge("calm", "saved"), `a checkpoint at ${at}`, progress && showProgress(progress)),
    h("pre", { class: "error" }, stringifyWithAllDigits(value)));

const action = (text, run, job) => h("div", { class: "actions" }, button(text, async () => (await run(job)) && navigate("job", job)));

function blockers(behind) {
  const describe = ({ key, job, id, halted }) =>
    h("span", {}, "for ", link("locks", { prefix: key }, code(key)), " behind ", link("job", { job, id }, code(`${job} ${id}`)), halted && ", which is dead");
  return behind.length > 0 ? behind.map(describe) : [h("span", {}, "for a slot, its rate or its handler")];
}

/** For each state in which a job can be found, a function that renders the details and the buttons. */
const DETAILS = {
  running: ({ replica, attempt, age_ms, progress }, job) =>
    [`on ${replica} for ${age(age_ms)}, attempt ${attempt}`, progress && showProgress(progress), action("Cancel", cancel, job)],
  // A job with no `replica` waits for its turn in an ordered queue.
  waiting: ({ replica, age_ms, behind }, job) =>
    [replica ? `on ${replica} for ${age(age_ms)}, ` : "in order, ", ...blockers(behind), action("Cancel", cancel, job)],
  unsent: ({ database, age_ms }) => `in the outbox of ${database} for ${age(age_ms)}`,
  delayed: ({ at, attempts, reason, letter }, _, queue) =>
    [`${at ? `until ${at}, ` : ""}attempt ${attempts + 1} is next (${reason})`, link("delayed", { queue, letter }, "Open")],
  dead: ({ at, attempts, reason, letter }, _, queue) =>
    [`${at ? `since ${at}, ` : ""}${reason} after ${counted(attempts, "attempt")}`, link("dead", { queue, letter }, "Open")],
  done: ({ at }) => `${at ? `at ${at}, ` : ""}with the result`,
  // The job's reply has begun a fan-in.
  parent: ({ children, ended, outcomes, finished }) => {
    const counts = Object.entries(outcomes).map(([outcome, number]) => `, ${number} ${outcome}`).join("");
    const then = finished ? "has ended" : ended < children ? "waits for the rest" : "is enqueued, running or dead";
    return [h("progress", { max: children || 1, value: children ? ended : 1 }), `${ended} of ${children} children have ended${counts}; its “then” job ${then}`];
  },
  cancelled: ({ age_ms }, job) => [`${age(age_ms)} ago, so it is dropped when it arrives`, action("Undo", undo, job)],
};
