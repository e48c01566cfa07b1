// The view of running jobs and of cancels, with buttons to cancel a job and to undo a cancel.

import { post } from "./api.js";
import { askToConfirm, button, byId, code, empty, fill, h, hint, link, onSubmit, runAction, table } from "./dom.js";
import { age, count, replicaName, stringifyWithAllDigits, sum } from "./format.js";

const MAX_ROWS = 200;

/** Asks the operator, and then posts a cancel or its undo. Resolves to whether the operator agreed. */
async function confirmAndPost(question, verb, request) {
  if (!(await askToConfirm(question, verb))) return false;
  await runAction(async () => (await post("cancel", request)).message);
  return true;
}

export const cancel = ({ job, id }) =>
  confirmAndPost(`Cancel ${job} "${id}"? It is stopped if it runs, commits nothing and is not retried.`, "Cancel job", { job, id });

export const undo = ({ job, id }) => confirmAndPost(`Let ${job} "${id}" run again?`, "Undo cancel", { job, id, undo: true });

/** Shows how far a job has come, with a bar if its total is known. */
export function showProgress(progress) {
  // A response that keeps all digits has a number such as 5.0 as an object, and this makes it a number again.
  const { done, total, note } = JSON.parse(stringifyWithAllDigits(progress));
  const amount = total == null ? done != null && count(done) : `${count(done)} of ${count(total)}`;
  return h("span", { class: "progress" },
    done != null && total > 0 && h("progress", { max: total, value: done, "aria-label": "Progress" }),
    [amount, note].filter(Boolean).join(", "));
}

const jobLink = ({ job, id }) => link("job", { job, id }, code(id));

onSubmit(byId("cancel-form"), cancel);

export function render(status) {
  fill(byId("running"), running(status));
  fill(byId("cancels"), cancels(status));
}

function running({ replicas }) {
  const total = (field) => sum(replicas.flatMap((replica) => Object.values(replica.jobs)), (job) => job[field]);
  const runs = replicas
    .flatMap((replica) => replica.running.map((run) => ({ ...run, replica: replicaName(replica) })))
    .sort((a, b) => b.age_ms - a.age_ms)
    .slice(0, MAX_ROWS);
  const waiting = total("waiting") > 0 && hint(`${count(total("waiting"))} waiting for keys, a limit or a slot.`);
  if (runs.length === 0) return [empty("No job was running when the replicas last reported."), waiting];
  const list = table(runs, (run) => `${run.replica} ${run.job} ${run.id}`, [
    ["Job", (run) => code(run.job)],
    ["Id", jobLink],
    ["Replica", (run) => code(run.replica)],
    ["Attempt", (run) => run.attempt, "right"],
    ["Age", (run) => age(run.age_ms), "right"],
    ...(runs.some((run) => run.progress) ? [["Progress", (run) => (run.progress ? showProgress(run.progress) : "")]] : []),
    ["", (run) => button("Cancel", () => cancel(run)), "right"],
  ]);
  return [list, total("running") > runs.length && hint(`The oldest ${runs.length} of ${count(total("running"))}.`), waiting];
}

/** Lists the latest cancels. The status's `cancels` is the number of all of them. */
function cancels({ cancels, latest_cancels: latest, uses_redis, redis_error }) {
  if (!uses_redis || redis_error) return empty("Cancels are kept in Redis, which this replica does not have now.");
  if (latest.length === 0) return empty("Nothing is cancelled. A job that has not run yet can be cancelled by its id.");
  const list = table(latest, (cancelled) => `${cancelled.job} ${cancelled.id}`, [
    ["Job", (cancelled) => code(cancelled.job)],
    ["Id", jobLink],
    ["Cancelled", (cancelled) => `${age(cancelled.age_ms)} ago`, "right"],
    ["", (cancelled) => button("Undo", () => undo(cancelled)), "right"],
  ]);
  return [list, cancels > latest.length && hint(`The latest ${latest.length} of ${count(cancels)}.`)];
}
