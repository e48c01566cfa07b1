/** The job document, as docs/handlers.md describes it, and the part of a `Job` that only reads it. */

import type { Child, Keys, Properties } from "./job.js";
import { valueAt } from "./json.js";

/** A batch's document lacks the optional fields, and its `jobs` have them. */
export interface JobDocument {
  seq: number;
  job: string;
  fence: number | null;
  keys: Keys;
  state: Record<string, unknown>;
  claim?: string;
  jobs?: JobDocument[];
  id?: string;
  idempotency_key?: string;
  attempt?: number;
  deferred?: number;
  ordered?: boolean;
  payload?: unknown;
  body_base64?: string;
  headers?: Record<string, unknown>;
  properties?: Properties;
  queue?: string;
  routing_key?: string;
  traceparent?: string;
  children?: Child[];
  checkpoint?: unknown;
}

// No object comes before either field, and a quote in a string is escaped. So the first match is the field.
const PAYLOAD = '"payload":';
const JOBS = '"jobs":[';

export class DocumentReader {
  readonly #document: JobDocument;
  readonly #text: string;

  constructor(document: JobDocument, text: string) {
    this.#document = document;
    this.#text = text;
  }

  get name(): string {
    return this.#document.job;
  }

  get id(): string {
    return this.#ofOneJob("id");
  }

  get idempotencyKey(): string {
    return this.#ofOneJob("idempotency_key");
  }

  get attempt(): number {
    return this.#ofOneJob("attempt");
  }

  get deferred(): number {
    return this.#document.deferred ?? 0;
  }

  get ordered(): boolean {
    return this.#document.ordered ?? false;
  }

  get fence(): number | null {
    return this.#document.fence;
  }

  get claim(): string | undefined {
    return this.#document.claim;
  }

  get keys(): Keys {
    return this.#document.keys;
  }

  get payload(): unknown {
    return this.#ofOneJob("payload");
  }

  get body(): Buffer {
    const encoded = this.#document.body_base64;
    if (encoded !== undefined) return Buffer.from(encoded, "base64");
    this.#ofOneJob("payload");
    return Buffer.from(valueAt(this.#text, this.#text.indexOf(PAYLOAD) + PAYLOAD.length));
  }

  get headers(): Record<string, unknown> {
    return this.#ofOneJob("headers");
  }

  get properties(): Properties {
    return this.#ofOneJob("properties");
  }

  get queue(): string {
    return this.#ofOneJob("queue");
  }

  get routingKey(): string {
    return this.#ofOneJob("routing_key");
  }

  get traceparent(): string | undefined {
    return this.#document.traceparent;
  }

  get children(): Child[] {
    return this.#document.children ?? [];
  }

  #ofOneJob<Name extends keyof JobDocument>(name: Name): Exclude<JobDocument[Name], undefined> {
    const value = this.#document[name];
    if (value === undefined) throw new TypeError(`a batch has no ${name}; each of its \`jobs\` has`);
    return value as Exclude<JobDocument[Name], undefined>;
  }
}

/** Pairs the document of each job in a batch with its own part of the line. */
export function documentsOfBatch(jobs: JobDocument[], line: string): [JobDocument, string][] {
  let start = line.indexOf(JOBS) + JOBS.length;
  return jobs.map((document) => {
    const text = valueAt(line, start);
    start += text.length + ",".length;
    return [document, text];
  });
}
