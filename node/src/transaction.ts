/** A transaction of node-postgres that ends with the call of `leasehold.commit`. */

import type { Queryable, TransactionOptions } from "./job.js";

interface Client extends Queryable {
  on?(event: "error", listener: () => void): unknown;
  off?(event: "error", listener: () => void): unknown;
}

interface Pool extends Queryable {
  totalCount: number;
  connect(): Promise<Client & { release(destroy: boolean): void }>;
}

/** A client that only one transaction uses, until it is released. */
interface Connection {
  client: Client;
  /** Ends the open transaction, if there is one, and releases the client. It never fails. */
  rollBack(isUrgent: boolean): Promise<void>;
  release(): void;
}

// A COMMIT inside the function would put the writes in with no claim. PostgreSQL runs the query of a
// held cursor at COMMIT, and this query fails, so such a COMMIT rolls back. Closing the cursor fails
// in turn if our transaction is no longer the open one.
const FORBID_COMMIT =
  "DECLARE leasehold_job_transaction CURSOR WITH HOLD FOR SELECT " +
  "CAST(concat('leasehold: do not commit inside job.transaction, which commits at its end') AS integer)";
const ALLOW_COMMIT = "CLOSE leasehold_job_transaction";
const CALL = "SELECT leasehold.commit($1, CAST($2 AS text))";
const ISOLATION_LEVELS = ["read committed", "repeatable read", "serializable"];

const ENDS_TRANSACTION = /^\s*(commit|end|abort|rollback(?!\s+(work\s+|transaction\s+)?to\b))\b/i;
const ENDED_INSIDE = "do not send COMMIT or ROLLBACK inside job.transaction, which ends the transaction itself";

/** What the failure of `ALLOW_COMMIT` means, by its SQLSTATE. */
const MISTAKES: Record<string, string> = {
  "25P02":
    "a statement in job.transaction failed and its error was caught, so PostgreSQL has aborted the " +
    "transaction; use a savepoint to go on after an error",
  "34000": ENDED_INSIDE,
};

/** For each client that the user has passed, when its latest transaction will have ended. */
const latestEnd = new WeakMap<Client, Promise<void>>();

function ignore(): void {}

async function borrow(pool: Pool): Promise<Connection> {
  const client = await pool.connect();
  // A lent client with no listener would end the process if it lost its connection. Its queries fail anyway.
  client.on?.("error", ignore);
  const release = (destroy: boolean) => {
    if (!destroy) client.off?.("error", ignore);
    client.release(destroy);
  };
  return {
    client,
    release: () => release(false),
    // ROLLBACK would wait behind a running query. Closing the connection rolls back too, and fails that query.
    rollBack: async (isUrgent) => release(isUrgent || !(await tryRollBack(client))),
  };
}

/** The statements of two jobs on one client would be one transaction, so the jobs take turns. */
async function waitForTurn(client: Client): Promise<Connection> {
  const earlier = latestEnd.get(client);
  let release = ignore;
  latestEnd.set(client, new Promise((resolve) => (release = resolve)));
  await earlier;
  return { client, release, rollBack: () => tryRollBack(client).then(() => release()) };
}

function tryRollBack(client: Client): Promise<boolean> {
  return client.query("ROLLBACK").then(
    () => true,
    () => false,
  );
}

/**
 * Wraps the client so that its queries fail once `refusal` gives an error. A query that came after the rollback,
 * as from one branch of a failed `Promise.all`, would otherwise commit by itself or in another job's transaction.
 */
function guarded(client: Client, refusal: (sql: string) => Error | undefined): Client {
  const query = (...values: Parameters<Client["query"]>): unknown => {
    const [statement] = values as (string | { text?: string } | undefined)[];
    const error = refusal(typeof statement === "string" ? statement : (statement?.text ?? ""));
    if (!error) return client.query(...values);
    const callback: unknown = values.at(-1);
    if (typeof callback !== "function") return Promise.reject(error);
    return process.nextTick(callback, error);
  };
  return new Proxy(client, { get: (target, name): unknown => (name === "query" ? query : Reflect.get(target, name)) });
}

function begin({ isolation }: TransactionOptions): string {
  if (isolation !== undefined && !ISOLATION_LEVELS.includes(isolation)) {
    throw new TypeError(`the isolation must be one of: ${ISOLATION_LEVELS.join(", ")}`);
  }
  return `BEGIN${isolation ? ` ISOLATION LEVEL ${isolation}` : ""}; ${FORBID_COMMIT}`;
}

async function commit(client: Client, claim: string, outputs: string): Promise<void> {
  await client.query(ALLOW_COMMIT).catch((cause: { code?: string }) => {
    const mistake = MISTAKES[cause.code ?? ""];
    throw mistake ? new Error(mistake, { cause }) : (cause as Error);
  });
  await client.query(CALL, [claim, outputs]);
  // In an aborted transaction COMMIT does not fail, but rolls back.
  const { command } = await client.query("COMMIT");
  if (command !== "COMMIT") throw new Error("PostgreSQL has rolled the job's transaction back at its COMMIT");
}

/**
 * Runs `work`, which returns the second argument of `leasehold.commit`, and commits. An abort rolls back at once, so
 * that a function which hangs holds no row locks. But this never settles before `work` has, as its code may still run.
 */
export async function runTransaction(
  database: Queryable,
  { claim, signal, ...options }: TransactionOptions & { claim: string; signal: AbortSignal },
  work: (client: Queryable) => Promise<string>,
): Promise<void> {
  if (typeof database?.query !== "function") {
    throw new TypeError("job.transaction takes a Client, a PoolClient or a Pool of node-postgres");
  }
  const opening = begin(options);
  signal.throwIfAborted();
  const connection = await ("totalCount" in database ? borrow(database as Pool) : waitForTurn(database));
  let rollingBack: Promise<void> | undefined;
  let hasWorkEnded = false;
  let mistake: Error | undefined;
  const rollBack = () => void (rollingBack ??= connection.rollBack(signal.aborted));
  const refusal = (sql: string) => {
    if (signal.aborted) return signal.reason as Error;
    if (hasWorkEnded) return new Error("this query came after the end of job.transaction; await it inside");
    // After a ROLLBACK of the function's own, each of its further writes would commit by itself.
    if (ENDS_TRANSACTION.test(sql)) mistake = new Error(ENDED_INSIDE);
    return mistake;
  };

  signal.addEventListener("abort", rollBack);
  try {
    signal.throwIfAborted();
    await connection.client.query(opening);
    signal.throwIfAborted();
    const outputs = await work(guarded(connection.client, refusal)).finally(() => (hasWorkEnded = true));
    signal.throwIfAborted();
    if (mistake) throw mistake;
    // From here on the claim decides, and a rollback must not come between these statements.
    signal.removeEventListener("abort", rollBack);
    await commit(connection.client, claim, outputs);
  } catch (error) {
    signal.removeEventListener("abort", rollBack);
    rollBack();
    await rollingBack;
    throw error;
  }
  connection.release();
}
