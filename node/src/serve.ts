/** Plain functions as handlers. */

import { Channel, endProcessSoon } from "./channel.js";
import type { Job } from "./job.js";
import { RunningJob } from "./running-job.js";

/**
 * It gets the payload, and returns the job's result. For a job with `batch` it gets an array of payloads, and
 * returns nothing or an array with each job's result. An `Error` in that array fails only its job.
 */
// eslint-disable-next-line @typescript-eslint/no-explicit-any -- Each function declares the type of its own payload.
export type JobFunction = (payload: any, job: Job) => unknown;

/**
 * Runs each job with the function that has its name, as many at once as the handler's `in_flight` allows.
 * It resolves when the daemon has closed stdin, and the process exits a moment later.
 */
export async function serve(functions: Record<string, JobFunction>): Promise<void> {
  const byName = new Map(Object.entries(functions ?? {}));
  if (byName.size === 0 || [...byName.values()].some((each) => typeof each !== "function")) {
    throw new TypeError("serve() takes an object with a function for each job's name, as in serve({ visit })");
  }
  const channel = await Channel.open(async (run) => {
    const { job: name, payload, jobs } = run.document;
    const jobFunction = byName.get(name);
    if (!jobFunction) throw new Error(`serve() has no function for ${name}; it has: ${[...byName.keys()].join(", ")}`);
    const given = jobs ? jobs.map((each) => each.payload) : payload;
    return run.done(await jobFunction.call(functions, given, new RunningJob(run)));
  });
  await channel.closed;
  endProcessSoon();
}
