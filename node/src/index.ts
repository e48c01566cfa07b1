/**
 * Runs Node functions as the jobs of a leasehold `process` handler. docs/node.md is the guide.
 *
 * `stdio` moves lines, `channel` speaks the protocol, and `serve` calls the user's functions. A `Run` is one
 * call of such a function. The function sees it as a `Job`, and `replies` makes the daemon's reply from it.
 */

export { Defer, Reject, Retry, Stopped, Unavailable } from "./errors.js";
export type { Duration, StopReason } from "./errors.js";
export type {
  Child,
  FollowUpOptions,
  Job,
  Keys,
  Progress,
  Properties,
  Queryable,
  TransactionClient,
  TransactionOptions,
} from "./job.js";
export { serve } from "./serve.js";
export type { JobFunction } from "./serve.js";
