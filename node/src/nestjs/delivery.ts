/** What a Nest handler has done with its message, and the stand-in for amqplib's channel through which it does so. */

import type { Job } from "../job.js";
import type { Run } from "../run.js";
import { RunningJob } from "../running-job.js";

/** A handler's verdict on its message. If several handlers give one, the latest in this list holds. */
const SETTLEMENTS = ["ack", "drop", "requeue"] as const;
export type Settlement = (typeof SETTLEMENTS)[number];

/** The deliveries of running jobs whose message a handler has asked for, by their delivery tags. */
const handedOut = new Map<number, Delivery>();

export class Delivery {
  readonly run: Run;
  settlement: Settlement | undefined;
  /** Whether a handler has asked for the channel, and so means to settle the message itself. */
  usesChannel = false;
  /** The errors that handlers, pipes, guards and interceptors have thrown, as they were before any filter. */
  readonly thrown: unknown[] = [];
  #job: Job | undefined;
  #message: Message | undefined;
  #onSettled: (() => void) | undefined;

  constructor(run: Run) {
    this.run = run;
  }

  get job(): Job {
    return (this.#job ??= new RunningJob(this.run));
  }

  get message(): Message {
    if (!this.#message) {
      this.#message = new Message(this.job, this.run.document.seq);
      handedOut.set(this.run.document.seq, this);
    }
    return this.#message;
  }

  settle(settlement: Settlement): void {
    if (SETTLEMENTS.indexOf(settlement) >= SETTLEMENTS.indexOf(this.settlement ?? "ack")) this.settlement = settlement;
    this.#onSettled?.();
  }

  untilSettled(): Promise<void> {
    return new Promise((resolve) => (this.#onSettled = resolve));
  }

  end(): void {
    if (this.#message) handedOut.delete(this.run.document.seq);
  }
}

/** A message as amqplib gives it. Most handlers take it only to ack it, so its content is made when it is read. */
export class Message {
  fields: { deliveryTag: number; redelivered: boolean; exchange: string; routingKey: string; consumerTag: string };
  properties: Record<string, unknown>;
  readonly #job: Job;
  #content: Buffer | undefined;

  constructor(job: Job, deliveryTag: number) {
    const redelivered = job.attempt > 1 || job.deferred > 0;
    this.fields = { deliveryTag, redelivered, exchange: "", routingKey: job.routingKey, consumerTag: "leasehold" };
    this.properties = amqplibProperties(job);
    this.#job = job;
    // As the message's own property, the content is also in a copy such as `{ ...message }`.
    Object.defineProperty(this, "content", Message.#CONTENT);
  }

  static readonly #CONTENT = {
    enumerable: true,
    get(this: Message): Buffer {
      return (this.#content ??= this.#job.body);
    },
    set(this: Message, content: Buffer): void {
      this.#content = content;
    },
  };
}

export function amqplibProperties({ properties, headers }: Job): Record<string, unknown> {
  return {
    contentType: properties.content_type,
    contentEncoding: properties.content_encoding,
    headers,
    priority: properties.priority,
    correlationId: properties.correlation_id,
    replyTo: properties.reply_to,
    messageId: properties.message_id,
    timestamp: properties.timestamp,
    type: properties.type,
    userId: properties.user_id,
    appId: properties.app_id,
  };
}

function settle({ fields: { deliveryTag } }: Message, allUpTo: boolean, settlement: Settlement): void {
  const delivery = handedOut.get(deliveryTag);
  if (delivery) delivery.settle(settlement);
  else if (settlement !== "ack") console.error(new Error("a message was nacked after its job had ended"));
  if (!allUpTo) return;
  for (const [tag, earlier] of handedOut) if (tag < deliveryTag && !earlier.settlement) earlier.settle(settlement);
}

function cannotPublish(): never {
  throw new Error("under leasehold the channel only acks and nacks; send with a ClientProxy or getJob().publish()");
}

/** One channel serves all messages, as in amqplib, so a handler may ack a message that another call was given. */
export const channel = {
  ack: (message: Message, allUpTo = false): void => settle(message, allUpTo, "ack"),
  nack: (message: Message, allUpTo = false, requeue = true): void =>
    settle(message, allUpTo, requeue ? "requeue" : "drop"),
  reject: (message: Message, requeue = true): void => settle(message, false, requeue ? "requeue" : "drop"),
  publish: cannotPublish,
  sendToQueue: cannotPublish,
};
