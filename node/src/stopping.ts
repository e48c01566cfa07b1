/**
 * Aborts a job's signal, and keeps the errors which that causes from ending the process.
 *
 * Node ends a process on any error that nothing catches, and with it every job of the process. An abort can
 * cause such errors in sound code, as when a request that nobody awaits yet is rejected. An error counts as caused
 * by an abort if it has a `Stopped` among its causes, or comes while the callbacks that the abort has set off still run.
 * Such an error is only logged. Every other one is left to Node and to the program's own listeners.
 */

import { describe, Stopped, withCauses } from "./errors.js";

let abortsInProgress = 0;
let errorsLogged = 0;
let isWatching = false;

function logIfCausedByStop(error: unknown): void {
  if (abortsInProgress === 0 && ![...withCauses(error)].some((each) => each instanceof Stopped)) return;
  errorsLogged += 1;
  // Node calls the monitors first, and goes on if the error then has a listener.
  process.once("uncaughtException", () => {
    console.error(`leasehold: stopping a job caused an error that nothing caught: ${describe(error)}`);
  });
}

/** After an uncaught error Node puts off the remaining callbacks, so an abort lasts until a turn has had no error. */
function endAbort(errorsBefore: number): void {
  if (errorsLogged === errorsBefore) abortsInProgress -= 1;
  else setImmediate((errorsNow) => setImmediate(endAbort, errorsNow), errorsLogged);
}

export function abort(controller: AbortController, reason: Stopped): void {
  if (!isWatching) process.on("uncaughtExceptionMonitor", logIfCausedByStop);
  isWatching = true;
  // Between two immediates Node runs the callbacks and reports the rejections that the first has caused, and no I/O.
  setImmediate(() => {
    abortsInProgress += 1;
    controller.abort(reason);
  });
  setImmediate(endAbort, errorsLogged);
}
