/** One call of a function, for a job or for a batch: what it has changed so far, and the reply that comes of that. */

import type { JobDocument } from "./document.js";
import { checkpointOf, Defer, Stopped } from "./errors.js";
import type { Progress, Queryable, TransactionOptions } from "./job.js";
import { field, mayHaveBigIntegers, parseExact, toExactJson } from "./json.js";
import type { Output } from "./outputs.js";
import { DONE, failure, successOfBatch, successOfJob } from "./replies.js";
import type { Reply } from "./replies.js";
import { State } from "./state.js";
import type { LineWriter } from "./stdio.js";
import { abort } from "./stopping.js";
import { runTransaction } from "./transaction.js";

const LOST_BY_CHECKPOINT =
  "A run that goes on from the checkpoint would never make them again. Keep them in the checkpoint, and apply " +
  "them at the job's end.";

const asItIs = (value: unknown) => value;

/** Most jobs use neither their state nor their signal, so each such part is made when it is first asked for. */
export class Run {
  readonly document: JobDocument;
  readonly line: string;
  isDraining = false;
  stopped: Stopped | undefined;
  /** Makes the result that a transaction stores from what its function has returned. */
  storedResultOf: (returned: unknown) => unknown = asItIs;
  /** Whether the job's transaction has committed, after which the job is done however its function ends. */
  hasCommitted = false;
  readonly #writer: LineWriter;
  #outputs: Output[] = [];
  #state: State | undefined;
  #controller: AbortController | undefined;
  #draining: Promise<void> | undefined;
  #resolveDraining: (() => void) | undefined;
  #exactDocument: JobDocument | undefined;
  #savedCheckpoint: string | undefined;
  #latestTransaction: Promise<unknown> | undefined;
  #isInTransaction = false;
  #hasReadSignal = false;
  #hasEnded = false;

  constructor(document: JobDocument, line: string, writer: LineWriter) {
    this.document = document;
    this.line = line;
    this.#writer = writer;
  }

  get state(): State {
    return (this.#state ??= new State(this.#exact().state));
  }

  get checkpoint(): unknown {
    return this.#savedCheckpoint === undefined ? this.#exact().checkpoint : parseExact(this.#savedCheckpoint);
  }

  get signal(): AbortSignal {
    this.#hasReadSignal = true;
    return this.#signal();
  }

  stop(reason: Stopped): void {
    if (this.stopped) return;
    this.stopped = reason;
    abort((this.#controller ??= new AbortController()), reason);
  }

  drain(): void {
    this.isDraining = true;
    this.#resolveDraining?.();
  }

  whenDraining(): Promise<void> {
    if (this.isDraining) return Promise.resolve();
    return (this.#draining ??= new Promise((resolve) => (this.#resolveDraining = resolve)));
  }

  add(output: Output): void {
    if (!this.#isTooLate("a message")) this.#outputs.push(output);
  }

  saveCheckpoint(value: unknown): void {
    if (this.#isTooLate("a checkpoint")) return;
    this.#savedCheckpoint = this.#encodeCheckpoint(value);
    this.#writer.writeNow(`{"seq":${this.document.seq},"checkpoint":${this.#savedCheckpoint}}`);
  }

  reportProgress({ done, total, note }: Progress): void {
    if ([done, total].some((count) => count != null && typeof count !== "number")) {
      throw new TypeError("a progress report's `done` and `total` must be numbers");
    }
    if (this.#hasEnded) return;
    // A count that is NaN is written as null, and so left out. It is not worth a failed attempt.
    const progress = JSON.stringify({ done, total, note: note == null ? undefined : String(note).toWellFormed() });
    this.#writer.writeNow(`{"seq":${this.document.seq},"progress":${progress}}`);
  }

  transaction<Result>(
    database: Queryable,
    work: (client: Queryable) => Result | Promise<Result>,
    options?: TransactionOptions,
  ): Promise<Result> {
    if (this.#isInTransaction) throw new Error("a job has one transaction; use a savepoint for a part of it");
    return (this.#latestTransaction = this.#transact(database, work, options));
  }

  async #transact<Result>(
    database: Queryable,
    work: (client: Queryable) => Result | Promise<Result>,
    options?: TransactionOptions,
  ): Promise<Result> {
    const { claim, job } = this.document;
    if (claim === undefined) throw new Error(`the job ${job} has no \`database\` in the config`);
    const outputsBefore = this.#outputs.length;
    let outputsStored = 0;
    let result!: Result;
    this.#isInTransaction = true;
    try {
      await runTransaction(database, { ...options, claim, signal: this.#signal() }, async (client) => {
        result = await work(client);
        outputsStored = this.#outputs.length;
        return `{${this.#success(this.storedResultOf(result)).slice(",".length)}}`;
      });
      this.hasCommitted = true;
      // The database has these messages now, so the reply must not repeat them.
      this.#outputs.splice(0, outputsStored);
      return result;
    } catch (error) {
      // The function may run the transaction again, and each message is to be sent once.
      this.#outputs.length = outputsBefore;
      if (checkpointOf(error) !== undefined) this.#refuseUncommittedChanges();
      throw error;
    } finally {
      this.#isInTransaction = false;
    }
  }

  /** The reply for a function that has returned. It throws if the job cannot count as done. */
  done(result: unknown): Reply {
    // A function that sees the abort and returns, as from `while (!signal.aborted)`, has not finished its work.
    if (this.#hasReadSignal) this.#signal().throwIfAborted();
    if (this.#isInTransaction) throw new Error("the function returned before its job.transaction had ended; await it");
    return DONE + (this.#state?.asFields() ?? "") + this.#success(result);
  }

  /** The reply for a function that has thrown. It throws if the error's checkpoint cannot be saved. */
  failed(error: unknown): Reply {
    const checkpoint = checkpointOf(error);
    if (checkpoint !== undefined) return failure(error) + field("checkpoint", this.#encodeCheckpoint(checkpoint));
    // The daemon refuses a `defer` with state. Dropping the change here would let the job loop for ever.
    return failure(error) + (error instanceof Defer ? (this.#state?.asFields() ?? "") : "");
  }

  end(reply: Reply): void {
    this.#hasEnded = true;
    // The daemon revokes the claim of a transaction that nobody has awaited. Its error must not end the process.
    if (this.#isInTransaction) this.#latestTransaction?.catch(console.error);
    this.#writer.writeSoon(`{"seq":${this.document.seq}${reply}}`);
  }

  #signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  #success(result: unknown): string {
    const { jobs } = this.document;
    return jobs ? successOfBatch(result, this.#outputs, jobs.length) : successOfJob(result, this.#outputs);
  }

  #exact(): JobDocument {
    this.#exactDocument ??= mayHaveBigIntegers(this.line) ? (parseExact(this.line) as JobDocument) : this.document;
    return this.#exactDocument;
  }

  #encodeCheckpoint(value: unknown): string {
    const json = toExactJson("the checkpoint", value);
    if (json === "null") throw new TypeError("a checkpoint cannot be null or undefined");
    this.#refuseUncommittedChanges();
    return json;
  }

  #refuseUncommittedChanges(): void {
    const refuse = (changes: string) => {
      throw new Error(`a checkpoint cannot be saved while the job has uncommitted ${changes}. ${LOST_BY_CHECKPOINT}`);
    };
    if (this.#isInTransaction) refuse("writes in job.transaction");
    if (this.#outputs.length > 0) refuse("follow-ups or publications");
    if (this.#state?.changedKeys().length) refuse("changes to its state");
  }

  /** An error thrown here would have no job to fail, and would end the process with all other jobs. */
  #isTooLate(what: string): boolean {
    if (this.#hasEnded) {
      console.error(new Error(`${this.document.job} has ended, so ${what} is dropped; an \`await\` may be missing`));
    }
    return this.#hasEnded;
  }
}
