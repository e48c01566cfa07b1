/** The messages that a job sends once it is committed. Each is kept as JSON, so a later change to its payload has no effect. */

import { field } from "./json.js";

export interface Output {
  readonly kind: "enqueue" | "publish" | "then";
  readonly json: string;
  /** The index of the job in a batch that has added it, if one has. */
  readonly ofJob: number | undefined;
}

/** The fields `enqueue`, `publish` and `then`, as a reply and `leasehold.commit` take them. */
export function outputFields(outputs: readonly Output[]): string {
  if (outputs.length === 0) return "";
  const all = (kind: Output["kind"]) => outputs.filter((each) => each.kind === kind).map((each) => each.json);
  const list = (items: string[]) => (items.length ? `[${items.join()}]` : undefined);
  return (
    field("enqueue", list(all("enqueue"))) + field("publish", list(all("publish"))) + field("then", all("then").at(-1))
  );
}
