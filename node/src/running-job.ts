/** The `Job` that a function is given. The jobs of a batch and the batch itself all act on one `Run`. */

import { DocumentReader, documentsOfBatch } from "./document.js";
import type { Duration } from "./errors.js";
import type { FollowUpOptions, Job, Progress, Queryable, TransactionClient, TransactionOptions } from "./job.js";
import { toJson } from "./json.js";
import type { Output } from "./outputs.js";
import type { Run } from "./run.js";

export class RunningJob extends DocumentReader implements Job {
  readonly #run: Run;
  readonly #indexInBatch: number | undefined;
  #jobs: Job[] | undefined;

  constructor(run: Run, document = run.document, text = run.line, indexInBatch?: number) {
    super(document, text);
    this.#run = run;
    this.#indexInBatch = indexInBatch;
  }

  get state(): Record<string, unknown> {
    return this.#run.state.values;
  }

  /** Outside strict mode, an assignment to a property with no setter would be ignored without an error. */
  set state(_: unknown) {
    throw new TypeError("job.state cannot be replaced; set its keys");
  }

  get jobs(): Job[] {
    const run = this.#run;
    if (!run.document.jobs || this.#indexInBatch !== undefined) return [this];
    return (this.#jobs ??= documentsOfBatch(run.document.jobs, run.line).map(
      ([document, text], index) => new RunningJob(run, document, text, index),
    ));
  }

  get signal(): AbortSignal {
    return this.#run.signal;
  }

  get checkpoint(): unknown {
    return this.#run.checkpoint;
  }

  set checkpoint(_: unknown) {
    throw new TypeError("job.checkpoint cannot be set; call job.saveCheckpoint");
  }

  get isDraining(): boolean {
    return this.#run.isDraining;
  }

  whenDraining(): Promise<void> {
    return this.#run.whenDraining();
  }

  saveCheckpoint(value: unknown): void {
    this.#run.saveCheckpoint(value);
  }

  reportProgress(progress: Progress): void {
    this.#run.reportProgress(progress);
  }

  expire(key: string, after: Duration): void {
    const { write } = this.#run.document.keys;
    if (!write.includes(key)) throw new RangeError(`${key} is not among the job's write keys: ${write.join(", ")}`);
    this.#run.state.expire(key, after);
  }

  enqueue(job: string, payload: unknown = null, { delay, id, headers }: FollowUpOptions = {}): void {
    this.#add("enqueue", { job, payload, delay, id, headers });
  }

  afterChildren(job: string, payload: unknown = null, { delay, id }: FollowUpOptions = {}): void {
    this.#requireWholeCall("afterChildren");
    this.#add("then", { job, payload, delay, id });
  }

  publish(exchange: string, routingKey: string, payload: unknown, { id, headers }: FollowUpOptions = {}): void {
    this.#add("publish", { exchange, routing_key: routingKey, payload, id, headers });
  }

  transaction<Database extends Queryable, Result>(
    database: Database,
    work: (client: TransactionClient<Database>) => Result | Promise<Result>,
    options?: TransactionOptions,
  ): Promise<Result> {
    this.#requireWholeCall("transaction");
    return this.#run.transaction(database, (client) => work(client as TransactionClient<Database>), options);
  }

  #add(kind: Output["kind"], message: object): void {
    this.#run.add({ kind, json: toJson("the message", message), ofJob: this.#indexInBatch });
  }

  #requireWholeCall(method: string): void {
    if (this.#indexInBatch !== undefined) throw new TypeError(`call ${method} on the batch, not on one of its jobs`);
  }
}
