import { RmqContext } from "@nestjs/microservices";

import type { Job } from "../job.js";
import { channel } from "./delivery.js";
import type { Delivery } from "./delivery.js";

/** The ESM and the CommonJS copy of the package both find a context's delivery under this symbol. */
const DELIVERY = Symbol.for("leasehold.delivery");

export function deliveryOf(context: unknown): Delivery | undefined {
  return (context as { [DELIVERY]?: Delivery } | null | undefined)?.[DELIVERY];
}

/** What `@Ctx()` gives: Nest's `RmqContext`, and the job as well. */
export class LeaseholdContext extends RmqContext {
  readonly #delivery: Delivery;

  /** @internal */
  constructor(delivery: Delivery, pattern: string) {
    // Most handlers never look at the message, so it is made only when one asks for it.
    super([{}, channel, pattern]);
    this.#delivery = delivery;
  }

  /** @internal */
  get [DELIVERY](): Delivery {
    return this.#delivery;
  }

  /** The job, with its state, its signal, its checkpoint and its transaction. */
  getJob(): Job {
    return this.#delivery.job;
  }

  override getMessage(): ReturnType<RmqContext["getMessage"]> {
    return this.#delivery.message;
  }

  override getChannelRef(): ReturnType<RmqContext["getChannelRef"]> {
    this.#delivery.usesChannel = true;
    return channel;
  }

  override getArgs(): ReturnType<RmqContext["getArgs"]> {
    return [this.getMessage(), channel, this.getPattern()];
  }

  override getArgByIndex(index: number): ReturnType<RmqContext["getArgByIndex"]> {
    return index === 1 ? this.getChannelRef() : this.getArgs()[index];
  }
}
