// Takes orders out of stock, and follows each with a receipt. Jobs overlap, so replies can come in any order.
import { createInterface } from "node:readline";

const jobs = {
  async order({ payload, state }) {
    const key = `stock:${payload.sku}`;
    const left = (state[key] ?? 0) - payload.count;
    if (!(left >= 0)) return { outcome: "reject", error: `not enough of ${payload.sku}` };
    return { outcome: "done", state: { [key]: left }, enqueue: [{ job: "receipt", payload }] };
  },
  async receipt({ payload }) {
    console.error(`receipt for order ${payload.order_id}`); // stderr goes to the daemon's log
    return { outcome: "done" };
  },
};

createInterface({ input: process.stdin }).on("line", async (line) => {
  const job = JSON.parse(line);
  const reply = await jobs[job.job](job).catch((error) => ({ outcome: "retry", error: error.stack }));
  console.log(JSON.stringify({ seq: job.seq, ...reply }));
});
