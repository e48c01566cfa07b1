/** The parts of a reply that say how a job has ended. A `Reply` is the text of the fields that follow `seq`. */

import { Defer, describe, outcomeOf, Retry } from "./errors.js";
import type { Outcome } from "./errors.js";
import { field, toJson } from "./json.js";
import { outputFields } from "./outputs.js";
import type { Output } from "./outputs.js";

export type Reply = string;

export const DONE: Reply = ',"outcome":"done"';

export function failure(error: unknown, outcome: Outcome = outcomeOf(error) ?? "retry"): Reply {
  const after = error instanceof Retry || error instanceof Defer ? error.after : undefined;
  return (
    field("outcome", `"${outcome}"`) +
    field("error", JSON.stringify(describe(error))) +
    field("after", after === undefined ? undefined : toJson("`after`", after))
  );
}

/** The fields of a single job that a `done` reply and `leasehold.commit` have in common. */
export function successOfJob(result: unknown, outputs: readonly Output[]): string {
  // As JSON an error is `{}`, and the job would count as done.
  if (result instanceof Error) throw result;
  return field("result", result == null ? undefined : toJson("the result", result)) + outputFields(outputs);
}

/** The same for a batch. `results` has an entry for each job, and a job whose entry is an error sends nothing. */
export function successOfBatch(results: unknown, outputs: readonly Output[], size: number): string {
  if (results == null) return outputFields(outputs);
  if (!Array.isArray(results) || results.length !== size) {
    throw new TypeError(`a batch's function returns nothing, or an array with an entry for each of its ${size} jobs`);
  }
  const hasFailed = (index: number | undefined) => index !== undefined && results[index] instanceof Error;
  const failed = results.flatMap((error, index) => {
    // One job of a batch cannot be `unavailable`, but it can wait at no attempt.
    const outcome = outcomeOf(error) === "unavailable" ? "defer" : undefined;
    return hasFailed(index) ? [`{"index":${index}${failure(error, outcome)}}`] : [];
  });
  const values = results.map((result: unknown, index) => (hasFailed(index) ? null : result));
  return (
    field("results", toJson("a result", values)) +
    field("failed", `[${failed.join()}]`) +
    outputFields(outputs.filter((output) => !hasFailed(output.ofJob)))
  );
}
