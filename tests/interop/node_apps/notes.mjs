// How the apps tell a test what they do, and how they wait for it.

import { appendFileSync, existsSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

export function note(name, value) {
  appendFileSync(`${name}.notes`, `${JSON.stringify(value)}\n`);
}

export async function gate(name, signal) {
  while (!existsSync(`${name}.gate`)) await setTimeout(20, undefined, { signal });
}

export const forEver = () => new Promise(() => {});
