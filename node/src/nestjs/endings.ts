/** Decides a job's reply from what its Nest handlers have done. docs/node.md has these rules as a table. */

import { RpcException } from "@nestjs/microservices";

import { describe, outcomeOf, Retry } from "../errors.js";
import { field } from "../json.js";
import { DONE, failure } from "../replies.js";
import type { Reply } from "../replies.js";
import type { Delivery } from "./delivery.js";

/** One message to the caller of `send()`. */
export interface Packet {
  response?: unknown;
  err?: unknown;
  isDisposed?: boolean;
}

export const INTERNAL_ERROR = { status: "error", message: "Internal server error" };
/** The result of a job from the commit of its transaction until its handler gives a response, which may be never. */
export const NO_RESPONSE: Packet = {
  err: { status: "error", message: "the job has committed, but has given no response", committed: true },
  isDisposed: true,
};
const NACKED = "the handler nacked the message";

/** Throws if the job ends in the same way whether or not a caller waits for it. */
function throwIfOutcomeIsGiven({ thrown, settlement, run }: Delivery): void {
  const asked = thrown.find(outcomeOf) as Error | undefined;
  if (asked) throw asked;
  if (settlement === "requeue") throw new Retry(NACKED, thrown.length ? { cause: thrown[0] } : {});
  // The stop may have caused the error, which must then not become the job's answer.
  if (run.stopped && thrown.length) throw thrown[0];
}

function why({ thrown }: Delivery): string {
  const [error] = thrown;
  if (error instanceof RpcException) return `RpcException: ${describe(error.getError())}`;
  return thrown.length ? describe(error) : NACKED;
}

export function replyToEvent(delivery: Delivery): Reply {
  throwIfOutcomeIsGiven(delivery);
  const { thrown, settlement, run } = delivery;
  if (!thrown.length && settlement !== "drop") return run.done(undefined);
  // A handler that has acked does not expect the message again, but its failure must not be lost.
  return failure(why(delivery), settlement ? "reject" : "retry");
}

/** `packets` is what Nest's own transport would send. An error is never retried, as the caller waits for it. */
export function replyToRequest(delivery: Delivery, packets: unknown[]): Reply {
  throwIfOutcomeIsGiven(delivery);
  const { thrown, settlement, run } = delivery;
  let json: string[];
  try {
    json = packets.map((packet) => JSON.stringify(packet));
  } catch (cause) {
    return rejection(new TypeError("the response cannot be JSON", { cause }), JSON.stringify({ err: INTERNAL_ERROR }));
  }
  const result = field("result", json.length === 1 ? json[0] : `{"leasehold_answers":[${json.join()}]}`);
  if (!thrown.length && settlement !== "drop") return run.done(undefined) + result;
  // The daemon ignores a failure after the commit, and the caller would never learn of this error.
  if (run.hasCommitted) return DONE + result;
  // An `RpcException` is an answer that the handler has chosen, so the job is done, though it commits no change.
  // A job with a database can be done only by its transaction.
  const isAnswer = settlement !== "drop" && thrown.every((error) => error instanceof RpcException);
  return isAnswer && run.document.claim === undefined ? DONE + result : rejection(why(delivery), json.at(-1));
}

/** Makes the job a dead letter, and has its caller sent `answer`. */
export function rejection(error: unknown, answer: string | undefined): Reply {
  return failure(error, "reject") + field("answer", answer);
}
