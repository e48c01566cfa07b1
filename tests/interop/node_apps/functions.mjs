import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";
import { Worker } from "node:worker_threads";

import { Defer, Reject, Retry, serve, Stopped, Unavailable } from "leasehold";

import { forEver, gate, note } from "./notes.mjs";

const commonJs = createRequire(import.meta.url)("leasehold");

const cycle = {};
cycle.self = cycle;
const BAD_RESULTS = { bigint: 1n, cycle, nan: { mean: NaN }, map: new Map([[1, 2]]), promise: [Promise.resolve(1)] };

// Each of these is done just before a checkpoint.
const UNCOMMITTED = {
  state: (job) => (job.state.k = 1),
  enqueue: (job) => job.enqueue("echo", 1),
};

// A logger such as pino writes to the descriptor, and may do so from a thread.
const NOISY_THREAD = `
  const { writeSync } = require("node:fs");
  setInterval(() => { try { writeSync(1, "noise from a thread\\n"); } catch {} }, 1);`;

function started(job) {
  note("started", { name: job.name, id: job.id, attempt: job.attempt, pid: process.pid });
}

// More than a pipe holds is still unwritten when `serve` begins.
console.log("starting ".repeat(20_000));
// This timer would keep the process alive, as a pool of connections does.
setInterval(() => {}, 1000);

const functions = {
  echo: (payload) => payload,

  describe(payload, job) {
    const { name, id, attempt, deferred, ordered, keys, state, headers, properties, queue, routingKey } = job;
    const body = job.body.toString("latin1");
    const has = { fence: job.fence > 0, key: job.idempotencyKey.length };
    return { name, id, attempt, deferred, ordered, keys, state, headers, properties, queue, routingKey, body, has };
  },

  bad: ({ kind }) => BAD_RESULTS[kind],

  count(payload, { state }) {
    state.a.count += 1;
    return typeof state.a.id;
  },

  tidy(payload, job) {
    delete job.state.a;
    job.expire("b", "1h");
  },

  fail({ kind, copy }, job) {
    const errors = copy === "commonjs" ? commonJs : { Defer, Reject, Retry, Unavailable };
    note("runs", [job.attempt, job.deferred, job.checkpoint ?? null]);
    if (kind === "Defer" && !job.deferred) throw new errors.Defer(0, { checkpoint: "deferred" });
    if (job.attempt === 1) throw new errors.Retry("busy", { after: "10ms", checkpoint: "retried" });
    const error = new errors.Reject("no such account");
    if (error instanceof Reject && !(error instanceof Retry) && commonJs.Reject !== Reject) throw error;
  },

  unavailable() {
    throw new Unavailable("the bank is down");
  },

  throws() {
    throw new TypeError("outer \ud83d", { cause: Object.assign(new Error("inner"), { password: "secret" }) });
  },

  loses({ change, by }, job) {
    UNCOMMITTED[change](job);
    if (by === "save") job.saveCheckpoint(1);
    throw new Defer(0, by === "defer" ? { checkpoint: 1 } : {});
  },

  parent(payload, job) {
    const part = {};
    for (part.n of [1, 2]) job.enqueue("echo", part);
    job.afterChildren("report");
  },

  report: (payload, job) => job.publish("amq.topic", job.queue, job.children.map((child) => child.result)),

  batch(payloads, { jobs, state }) {
    return payloads.map(({ key }, index) => {
      jobs[index].publish("amq.topic", jobs[index].queue, jobs[index].body.toString());
      if (key === "bad") return new Reject("no title");
      return (state[key] = index);
    });
  },

  noise() {
    new Worker(NOISY_THREAD, { eval: true });
    spawn("sh", ["-c", "while echo noise from a subprocess; do sleep 0.002; done"], { stdio: "inherit" });
    // This would swallow the jobs that follow, and never end.
    execFileSync("cat", { stdio: "inherit" });
  },

  large({ n }, job) {
    process.stdout.write("no newline ");
    console.log(JSON.stringify({ seq: n + 1, outcome: "reject" }));
    job.state[job.keys.write[0]] = "é".repeat(200_000) + n;
  },

  async bystander(payload, job) {
    started(job);
    await gate("bystanders");
    note("ended", process.pid);
  },

  async honours(payload, job) {
    started(job);
    await once(job.signal, "abort");
    note("reasons", job.signal.reason instanceof Stopped && job.signal.reason.reason);
    throw job.signal.reason;
  },

  async messy(payload, job) {
    const { signal } = job;
    started(job);
    for (const which of ["one", "another"]) {
      signal.addEventListener("abort", () => {
        throw new Error(`${which} listener has failed`);
      });
    }
    signal.addEventListener("abort", async () => {
      await null;
      throw new Error("an async listener has failed");
    });
    const request = () => setTimeout(60_000, undefined, { signal });
    request();
    request().finally(() => setTimeout(50));
    new Promise((resolve, reject) => signal.addEventListener("abort", () => reject("no Error, and no cause")));
    await request();
  },

  async leaves(payload, job) {
    while (!job.signal.aborted) await setTimeout(10);
  },

  hangs(payload, job) {
    started(job);
    return forEver();
  },

  crashes() {
    Promise.reject(new Error("a bug that no stop has caused"));
    return forEver();
  },

  async waitsForDrain(payload, job) {
    started(job);
    await job.whenDraining();
    return job.isDraining;
  },
};

// A second name lets a config give the same function a short timeout.
for (const name of ["honours", "messy", "hangs"]) functions[`${name}Late`] = functions[name];
if (process.env.CLEANS_UP_SLOWLY) {
  process.on("SIGTERM", async () => {
    await setTimeout(1500);
    note("cleaned", true);
    process.exit();
  });
}
await serve(functions);
note("closed", true);
