// The guide's export copies rows with this. It waits at the rows 100 and 200, until the test lets it go on.

import { setImmediate } from "node:timers/promises";

import { gate, note } from "./notes.mjs";

export async function copyRow(row, signal) {
  note("rows", row);
  await setImmediate();
  if (row === 100 || row === 200) await gate(`row-${row}`, signal);
}
