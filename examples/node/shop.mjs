// Takes orders out of stock, and follows each with a receipt.
import { Reject, serve } from "leasehold";

function order(payload, job) {
  const key = `stock:${payload.sku}`;
  const left = (job.state[key] ?? 0) - payload.count;
  if (!(left >= 0)) throw new Reject(`not enough of ${payload.sku}`);
  job.state[key] = left;
  job.enqueue("receipt", payload);
  return { left };
}

function receipt(payload) {
  console.log(`receipt for order ${payload.order_id}`); // This goes to the daemon's log.
}

await serve({ order, receipt });
