/** What a function sees of its job. */

import type { Duration } from "./errors.js";

/* eslint-disable @typescript-eslint/no-explicit-any -- These values are the user's own JSON, as from `JSON.parse`. */

export interface Keys {
  readonly write: readonly string[];
  readonly read: readonly string[];
}

/** The message's AMQP properties. */
export interface Properties {
  message_id?: string;
  correlation_id?: string;
  reply_to?: string;
  type?: string;
  content_type?: string;
  content_encoding?: string;
  app_id?: string;
  user_id?: string;
  priority?: number;
  timestamp?: number;
}

/** How one child of a fan-in has ended. */
export interface Child {
  job?: string | null;
  id: string;
  outcome: "done" | "dead" | "cancelled" | "superseded";
  result: any;
  error?: string;
}

export interface Progress {
  done?: number;
  total?: number;
  note?: string;
}

export interface FollowUpOptions {
  delay?: Duration;
  id?: string;
  headers?: Record<string, unknown>;
}

/** A `Client`, `PoolClient` or `Pool` of node-postgres. */
export interface Queryable {
  query(text: string, values?: any[]): Promise<{ command: string }>;
}

/** What a transaction's function gets: the client itself, or the queries of one that the pool has lent. */
export type TransactionClient<Database extends Queryable> = Database extends { totalCount: number }
  ? Pick<Database, "query">
  : Database;

export interface TransactionOptions {
  isolation?: "read committed" | "repeatable read" | "serializable";
}

/**
 * One run of a job. What it changes in `state`, and the messages that it adds, are committed if the
 * function returns. A batch has only what its jobs share, and the rest is in each of its `jobs`.
 */
export interface Job {
  /** The job's name in the config. */
  readonly name: string;
  /** The same on every attempt. */
  readonly id: string;
  /** The same on every attempt, and for no other job. */
  readonly idempotencyKey: string;
  /** Counts from 1. */
  readonly attempt: number;
  /** How often the handler has deferred the job. */
  readonly deferred: number;
  /** Whether the job has a place in an ordered queue. */
  readonly ordered: boolean;
  /** The fencing token, or null for a job with no keys. */
  readonly fence: number | null;
  /** For a job with a database: what its transaction gives to `leasehold.commit`. */
  readonly claim: string | undefined;
  readonly keys: Keys;
  /** The value of each key, or null where unset. An integer that a number cannot hold is a bigint. */
  readonly state: Record<string, any>;
  /** The body, if it is JSON, and otherwise null. */
  readonly payload: any;
  /** The body's bytes, in which a number has every digit. */
  readonly body: Buffer;
  readonly headers: Record<string, any>;
  readonly properties: Properties;
  readonly queue: string;
  readonly routingKey: string;
  /** The W3C trace context, if there is one. */
  readonly traceparent: string | undefined;
  /** For a job that was named in `afterChildren`: how its parent's follow-ups have ended, in order. */
  readonly children: readonly Child[];
  /** The jobs of this call: those of a batch, or else just this one. */
  readonly jobs: readonly Job[];
  /** It is aborted when the job must stop. Its `reason` is then a `Stopped`. */
  readonly signal: AbortSignal;
  /** The last checkpoint that this run or an earlier one has saved, or undefined. */
  readonly checkpoint: any;
  /** Whether the replica has begun to drain, so that a long job should save its checkpoint and defer. */
  readonly isDraining: boolean;

  /** Resolves when the replica begins to drain. */
  whenDraining(): Promise<void>;
  /** Gives `value` to every later run of this job. It throws if the job has changes that are not committed. */
  saveCheckpoint(value: unknown): void;
  /** Shows the operator how far the job is. */
  reportProgress(progress: Progress): void;
  /** Has a write key's state deleted this long after the commit, or kept with `"never"`. */
  expire(key: string, after: Duration): void;
  /** Adds a follow-up job, which is published once this one is committed. */
  enqueue(job: string, payload?: unknown, options?: FollowUpOptions): void;
  /** Sets the job that runs once all follow-ups have ended, in whatever way. It is the reply's `then`. */
  afterChildren(job: string, payload?: unknown, options?: Omit<FollowUpOptions, "headers">): void;
  /** Adds a message for an exchange in `publish_to`, which is sent once this job is committed. */
  publish(
    exchange: string,
    routingKey: string,
    payload: unknown,
    options?: { id?: string; headers?: Record<string, string | number | boolean> },
  ): void;
  /**
   * For a job with a database: runs `work` in a transaction that takes effect exactly once. What `work`
   * returns is the job's result. That and the job's messages are stored in the same transaction.
   */
  transaction<Database extends Queryable, Result>(
    database: Database,
    work: (client: TransactionClient<Database>) => Result | Promise<Result>,
    options?: TransactionOptions,
  ): Promise<Result>;
}
