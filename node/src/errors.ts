/** The errors with which a function says how its job ends, and the one with which it is told to stop. */

import { inspect } from "node:util";

/** Text such as `"1h 30m"` or `"250ms"`, or a number of seconds. */
export type Duration = string | number;

export type StopReason = "timeout" | "cancel" | "lease" | "drain";

/**
 * A program can load both the ESM and the CommonJS copy of this package. Both mark their errors with
 * this symbol, and `instanceof` goes by the mark, so each copy knows the other's errors.
 */
const KIND = Symbol.for("leasehold.error");

function kindOf(value: unknown): unknown {
  return (value as { [KIND]?: unknown } | null | undefined)?.[KIND];
}

function mark(errorClass: { prototype: Error }, name: string): void {
  Object.defineProperties(errorClass.prototype, {
    [KIND]: { value: name },
    name: { value: name, writable: true, configurable: true },
  });
  Object.defineProperty(errorClass, Symbol.hasInstance, {
    value(this: { prototype: Error }, value: object): boolean {
      // A subclass inherits this function, and must not match the other instances of its parent.
      if (this !== errorClass) return Object.prototype.isPrototypeOf.call(this.prototype, value);
      return kindOf(value) === name;
    },
  });
}

/** Spends an attempt, as any error does. The next one starts after `after`, and gets `checkpoint`. */
export class Retry extends Error {
  readonly after: Duration | undefined;
  readonly checkpoint: unknown;

  constructor(message = "", options: { after?: Duration; checkpoint?: unknown; cause?: unknown } = {}) {
    super(message, options);
    this.after = options.after;
    this.checkpoint = options.checkpoint;
  }
}

/** Sends the job to the dead letters at once. */
export class Reject extends Error {}

/** Runs the job again after a while, and spends no attempt. The next run gets `checkpoint`. */
export class Defer extends Error {
  readonly after: Duration | undefined;
  readonly checkpoint: unknown;

  constructor(after?: Duration, options: { checkpoint?: unknown } = {}) {
    super("the job is deferred");
    this.after = after;
    this.checkpoint = options.checkpoint;
  }
}

/** Says that what the job depends on is down. The jobs of its name back off, and spend no attempt. */
export class Unavailable extends Error {}

/** The `reason` of a job's `signal`. */
export class Stopped extends Error {
  readonly reason: StopReason;

  constructor(reason: StopReason) {
    super(`the job was stopped: ${reason}`);
    this.reason = reason;
  }
}

mark(Retry, "Retry");
mark(Reject, "Reject");
mark(Defer, "Defer");
mark(Unavailable, "Unavailable");
mark(Stopped, "Stopped");

export type Outcome = "retry" | "reject" | "defer" | "unavailable";

/** The reply that an error asks for, if it is one of the four that do. */
export function outcomeOf(error: unknown): Outcome | undefined {
  if (error instanceof Retry) return "retry";
  if (error instanceof Reject) return "reject";
  if (error instanceof Defer) return "defer";
  return error instanceof Unavailable ? "unavailable" : undefined;
}

export function checkpointOf(error: unknown): unknown {
  return error instanceof Retry || error instanceof Defer ? (error.checkpoint ?? undefined) : undefined;
}

/** An error, its `cause` or the members of an `AggregateError`, their causes, and so on. */
export function withCauses(error: unknown): Set<unknown> {
  const all = new Set([error]);
  for (const each of all) {
    if (each instanceof Error && each.cause !== undefined) all.add(each.cause);
    if (each instanceof AggregateError) for (const member of each.errors) all.add(member);
  }
  return all;
}

/** The text for the log and the dead letter. An error's other fields are left out, as they can hold secrets. */
export function describe(error: unknown): string {
  const text = (each: unknown): string => {
    if (typeof each === "string") return each;
    if (!(each instanceof Error)) return inspect(each);
    if (outcomeOf(each)) return each.message;
    const stack = String(each.stack ?? each.name);
    return stack.includes(each.message) ? stack : `${each.message}\n${stack}`;
  };
  return [...withCauses(error)].map(text).join("\ncaused by: ").toWellFormed();
}
