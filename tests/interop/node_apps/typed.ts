// A program that uses the package's types. A line after an expected error fails if the types have become `any`.

import { Reject, serve } from "leasehold";
import type { Job } from "leasehold";
import { LeaseholdTransport } from "leasehold/nestjs";
import type { Client, Pool } from "pg";

export async function count(job: Job, pool: Pool, client: Client): Promise<number> {
  await job.transaction(client, (same) => same.escapeLiteral("a"));
  return job.transaction(pool, async (lent) => {
    const { rows } = await lent.query<{ n: number }>("SELECT 1 AS n");
    // @ts-expect-error The row has no such column.
    return rows[0].n + rows[0].m;
  });
}

void serve({
  visit(payload: { page: string }, job) {
    // @ts-expect-error A job must not be a thenable.
    job.then("report");
    throw new Reject(payload.page);
  },
});

// @ts-expect-error The option is a boolean.
new LeaseholdTransport({ noAck: "no" });
