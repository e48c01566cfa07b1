import { Defer, Reject, serve } from "leasehold";
import pg from "pg";

import { forEver, gate, note } from "./notes.mjs";

const options = { connectionString: process.env.DATABASE_URL };
const pool = new pg.Pool({ ...options, max: 4 }).on("error", console.error);
const client = new pg.Client(options);
await client.connect();
const DATABASES = { pool, client, lent: await pool.connect() };

const insert = (database, job) => database.query("INSERT INTO entries VALUES ($1)", [job.id]);
const fail = (database) => database.query("SELECT 1 / 0");

// Each of these follows an insert, in the same transaction.
const ENDINGS = {
  async commits(database) {
    await database.query("SAVEPOINT part");
    await fail(database).catch(() => database.query("ROLLBACK TO SAVEPOINT part"));
    return "stored";
  },
  throws: () => Promise.reject(new Error("the function has failed")),
  swallows: (database) => fail(database).catch(() => "swallowed"),
  commitsItself: (database) => database.query("SELECT 1; COMMIT").catch(() => "swallowed"),
  async rollsBackItself(database, job) {
    await database.query("ROLLBACK").catch(() => "swallowed");
    await insert(database, job);
  },
  savesCheckpoint: (database, job) => job.saveCheckpoint(1),
  defersWithCheckpoint: () => Promise.reject(new Defer(0, { checkpoint: 1 })),
  returnsBigInt: () => 1n,
  losesConnection: (database) => database.query("SELECT pg_terminate_backend(pg_backend_pid())"),
  leavesQuery(database, job) {
    gate("late").then(() => insert(database, job).catch((error) => note("late", error.message)));
    throw new Error("another branch has failed");
  },
  sleeps: (database) => database.query("SELECT pg_sleep(600)"),
  async goesOn(database, job) {
    note("waiting", true);
    await gate("late");
    await insert(database, job).catch((error) => note("late", error.message));
  },
};

await serve({
  enter: ({ database, ending }, job) =>
    job.transaction(DATABASES[database], async (transaction) => {
      await insert(transaction, job);
      job.enqueue("receipt", job.id);
      return ENDINGS[ending](transaction, job);
    }),

  async again(payload, job) {
    const attempt = (ending) => async (transaction) => {
      job.enqueue("receipt", job.id);
      await insert(transaction, job);
      await ending(transaction);
      return (await transaction.query("SHOW transaction_isolation")).rows[0];
    };
    await job.transaction(pool, attempt(fail)).catch(() => {});
    await job.transaction(pool, attempt(ENDINGS.commits), { isolation: "serializable" });
    if (payload.dies) process.exit(1);
  },

  batch: (payloads, batch) =>
    batch.transaction(pool, async (transaction) => {
      const results = [];
      for (const job of batch.jobs) {
        job.enqueue("receipt", job.id);
        results.push(job.id === "bad" ? new Reject("sold out") : (await insert(transaction, job)).rowCount);
      }
      return results;
    }),

  bystander: forEver,

  receipt: (id) => note("receipts", id),
});
