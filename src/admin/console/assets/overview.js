// The overview, which shows the plots, the queues and their tenants, the jobs and the replicas.

import { post } from "./api.js";
import { badge, button, byId, code, empty, fill, h, hint, link, runAction, table } from "./dom.js";
import { age, count, counted, latency, replicaName, sum } from "./format.js";
import { orderedQueues } from "./order.js";
import { plots } from "./plots.js";

export function render(status) {
  fill(byId("plots"), plots());
  fill(byId("queues"), queues(status), orderedQueues(status), tenants(status));
  fill(byId("job-totals"), jobs(status));
  fill(byId("replicas"), replicas(status));
}

function queueState(queue) {
  // `paused` is null while Redis does not answer, and `consumers` is missing while RabbitMQ does not.
  if (queue.paused) return badge("warn", "paused");
  if (queue.consumers === 0) return badge("bad", "not consumed");
  return queue.paused === null || queue.consumers === undefined ? badge("faint", "unknown") : badge("good", "active");
}

async function togglePause({ name, paused }) {
  const { replicas, lagging } = await post(paused ? "resume" : "pause", { queue: name });
  if (lagging > 0) throw new Error(`The order stands, but ${counted(lagging, "replica")} did not follow yet.`);
  return `${paused ? "Resumed" : "Paused"} ${name} on ${counted(replicas, "replica")}.`;
}

function queues({ queues, replicas, uses_redis, redis_error }) {
  // `view` names both a count of the queue and the console's page that lists those letters.
  const linked = (view) => (queue) => (queue[view] ? link(view, { queue: queue.name }, count(queue[view])) : count(queue[view]));
  // Count replicas by their reports. The broker counts several consumers for a replica whose window has grown.
  const activeReplicas = ({ name }) => replicas.filter((replica) => !replica.draining && replica.paused[name] === false).length;
  // The jobs that are set aside are among the ready ones.
  const ready = (queue) => [count(queue.ready), queue.set_aside > 0 && h("small", {}, ` (${count(queue.set_aside)} set aside)`)];
  const canPause = (queue) => uses_redis && queue.paused !== null;
  return table(queues, (queue) => queue.name, [
    ["Queue", (queue) => code(queue.name)],
    ["State", queueState],
    ["Ready", ready, "right"],
    ["Delayed", linked("delayed"), "right"],
    // Whoever reads dead letters holds them unacked meanwhile, and the broker's count leaves those out.
    ["Dead", (queue) => (queue.dead_being_read ? "being read" : linked("dead")(queue)), "right"],
    ["Replicas", (queue) => (uses_redis && !redis_error ? count(activeReplicas(queue)) : "?"), "right"],
    ["", (queue) => canPause(queue) && button(queue.paused ? "Resume" : "Pause", () => runAction(() => togglePause(queue))), "right"],
  ]);
}

function tenants({ queues }) {
  const describe = ({ name, tenants }) =>
    // An ordered queue has another block in this card, whose key is the queue's name alone.
    h("div", { class: "rows tenants", "data-key": `tenants of ${name}` },
      hint(`These tenants of ${name} have the most jobs waiting, including those that are set aside.`),
      table(tenants, ({ tenant }) => tenant, [
        ["Tenant", ({ tenant }) => (tenant === "" ? h("span", { class: "faint" }, "no tenant") : code(tenant))],
        ["Running", ({ running }) => count(running), "right"],
        ["Waiting", ({ waiting }) => count(waiting), "right"],
      ]));
  return queues.filter((queue) => queue.tenants?.length > 0).map(describe);
}

function jobs({ queues, replicas }) {
  const total = (name, of) => sum(replicas.flatMap((replica) => replica.jobs[name] ?? []), of);
  const column = (heading, of) => [heading, (name) => count(total(name, of)), "right"];
  const mean = (name) => total(name, (job) => job.run_seconds) / total(name, (job) => job.runs);
  return table(queues.flatMap((queue) => queue.jobs), (name) => name, [
    ["Job", code],
    column("Running", (job) => job.running),
    column("Waiting", (job) => job.waiting),
    column("Done", (job) => job.outcomes.done),
    column("Retried", (job) => job.outcomes.retried),
    column("Dead", (job) => job.outcomes.dead),
    ["Mean time", (name) => (Number.isFinite(mean(name)) ? latency(mean(name)) : "–"), "right"],
  ]);
}

function replicas({ replicas, lost_replicas, uses_redis, redis_error }) {
  // A lost replica has stopped reporting without a clean shutdown. Its last report is still listed for a moment.
  const lost = ({ id }) => lost_replicas.some((replica) => replica.id === id);
  if (replicas.length === 0) return empty("No replica has reported in the last five seconds.");
  const total = (replica, field) => sum(Object.values(replica.jobs), (job) => job[field]);
  const state = ({ ready, draining, troubles }) =>
    ready ? badge("good", "ready") : draining ? badge("warn", "draining") : h("span", { class: "bad" }, troubles.join("; "));
  const pool = (replica) => [
    h("meter", { value: total(replica, "running"), max: replica.slots, "aria-label": "Slots in use" }),
    `${total(replica, "running")} of ${replica.slots}`,
  ];
  const list = table(replicas, (replica) => replica.id, [
    ["Replica", (replica) => code(replicaName(replica))],
    ["State", (replica) => (lost(replica) ? badge("bad", "silent") : state(replica))],
    ["Version", (replica) => replica.version],
    ["Pool", pool],
    ["Waiting", (replica) => count(total(replica, "waiting")), "right"],
    ["Up for", (replica) => age(replica.uptime_ms), "right"],
  ]);
  const isAlone = !uses_redis || redis_error;
  return [list, isAlone && hint("Replicas report through Redis. Without it, this page shows only the one that serves it.")];
}
