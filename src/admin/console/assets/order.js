// Renders the ordered queues in the overview: each one's sequencer, and the keys on which jobs wait. A key's head is
// the job that is first on it. A head's state is `halted`, `running`, `waiting` for another key, or `blocked`, which
// means that it has its turn but RabbitMQ does not take its copy.

import { post } from "./api.js";
import { askToConfirm, badge, button, code, h, hint, link, runAction, table } from "./dom.js";
import { age, count, counted, replicaName } from "./format.js";

const MAX_KEYS = 20;

async function skip(queue, { key, job, id }) {
  if (!(await askToConfirm(`Let the jobs on ${key} pass ${job} ${id}? They then run out of order with it.`, "Skip"))) return;
  await runAction(async () => {
    const skipped = await post("order/skip", { queue, key, job, id });
    return `Skipped ${skipped.job} ${skipped.id}.`;
  });
}

function sequencer({ sequencer, other_consumers, blocked }, replicas) {
  if (!sequencer) return "It has no sequencer.";
  const replica = replicas.find((replica) => replica.id === sequencer);
  const wait = other_consumers ? `, which waits for ${counted(other_consumers, "other consumer")} to go` : "";
  const block = blocked ? ` RabbitMQ does not take ${counted(blocked, "job")} from it.` : "";
  return `Its sequencer is ${replica ? replicaName(replica) : sequencer}${wait}.${block}`;
}

function keys(queue, { keys }) {
  const state = (head) => (head.state === "halted" ? link("dead", { queue, job: head.job, id: head.id }, badge("bad", "halted")) : badge(head.state === "blocked" ? "bad" : "calm", head.state));
  return table(keys.slice(0, MAX_KEYS), (head) => `${head.key} ${head.id}`, [
    ["Key", (head) => code(head.key)],
    ["State", state],
    ["First job", ({ job, id }) => link("job", { job, id }, code(`${job} ${id}`))],
    ["For", (head) => age(head.age_ms), "right"],
    ["Behind it", (head) => count(head.behind), "right"],
    ["", (head) => head.state === "halted" && button("Skip", () => skip(queue, head)), "right"],
  ]);
}

export function orderedQueues({ queues, replicas }) {
  const describe = ({ name, order }) => {
    const totals = `${count(order.waiting)} wait for their turn, and ${count(order.halted)} halt their keys.`;
    const summary = hint(`${name} is ordered. ${sequencer(order, replicas)} Of its jobs, ${totals}`);
    return h("div", { class: "rows", "data-key": name }, summary, order.keys.length > 0 && keys(name, order));
  };
  return queues.filter((queue) => queue.order).map(describe);
}
