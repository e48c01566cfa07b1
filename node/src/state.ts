/** The state of a job's keys, and what the function has changed in it. */

import type { Duration } from "./errors.js";
import { field, fingerprint, toExactJson, toJson } from "./json.js";

export class State {
  readonly values: Record<string, unknown>;
  readonly #before = new Map<string, string>();
  readonly #expiries = new Map<string, Duration>();

  constructor(values: Record<string, unknown>) {
    this.values = values;
    for (const key of Object.keys(values)) this.#before.set(key, this.#fingerprint(key));
  }

  expire(key: string, after: Duration): void {
    this.#expiries.set(key, after);
  }

  /** The keys that a commit writes. An expiry is set only with a value, so its key is among them. */
  changedKeys(): string[] {
    const keys = new Set([...this.#before.keys(), ...Object.keys(this.values)]);
    return [...keys].filter((key) => this.#expiries.has(key) || this.#fingerprint(key) !== this.#before.get(key));
  }

  /** The reply's fields `state` and `state_expiry`. */
  asFields(): string {
    const changed = this.changedKeys();
    if (changed.length === 0) return "";
    const state = Object.fromEntries(changed.map((key) => [key, this.#valueOf(key)]));
    const expiries = this.#expiries.size ? toJson("an expiry", Object.fromEntries(this.#expiries)) : undefined;
    return field("state", toExactJson("the state", state)) + field("state_expiry", expiries);
  }

  #valueOf(key: string): unknown {
    return Object.hasOwn(this.values, key) ? (this.values[key] ?? null) : null;
  }

  #fingerprint(key: string): string {
    return fingerprint(`the state of ${key}`, this.#valueOf(key));
  }
}
