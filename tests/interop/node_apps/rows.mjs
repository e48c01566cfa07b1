// The guide's export copies rows with this. It waits at the rows 100 and 200, until the test lets it go on.

import { setImmediate, setTimeout } from "node:timers/promises";

import { gate, note } from "./notes.mjs";

let awaitsDrain = false;

export async function copyRow(row, signal) {
  note("rows", row);
  // The test begins a drain at row 100, and its notice must have time to arrive before row 200.
  awaitsDrain ||= row === 100;
  await (awaitsDrain ? setTimeout(100) : setImmediate());
  if (row === 100 || row === 200) await gate(`row-${row}`, signal);
}
