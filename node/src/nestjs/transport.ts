/** Takes jobs from the daemon, and calls the Nest handlers of their patterns. */

import { RmqRecord, Server, Transport } from "@nestjs/microservices";
import type { CustomTransportStrategy, Deserializer, MessageHandler, Serializer } from "@nestjs/microservices";
import { NO_MESSAGE_HANDLER } from "@nestjs/microservices/constants.js";
import { RequestContextHost } from "@nestjs/microservices/context/request-context-host.js";
import { isObservable } from "rxjs";

import { Channel, endProcess, endProcessSoon } from "../channel.js";
import { Retry } from "../errors.js";
import type { Reply } from "../replies.js";
import type { Run } from "../run.js";
import { LeaseholdContext } from "./context.js";
import { amqplibProperties, Delivery } from "./delivery.js";
import { INTERNAL_ERROR, NO_RESPONSE, rejection, replyToEvent, replyToRequest } from "./endings.js";
import type { Packet } from "./endings.js";
import { noteThrownErrors } from "./thrown.js";
import { matchesTopic } from "./topics.js";

/** These mean what they do for Nest's RabbitMQ transport. Its other options are in leasehold's config. */
export interface LeaseholdTransportOptions {
  /** With `false`, an event's job lasts until its handler has acked or nacked the message. */
  noAck?: boolean;
  /** Lets `*` and `#` in a handler's pattern match as in a topic exchange. */
  wildcards?: boolean;
  serializer?: Serializer;
  deserializer?: Deserializer;
}

/** A message of Nest. Only that of `send()` has an id. */
interface Request {
  pattern?: unknown;
  data?: unknown;
  id?: unknown;
}

export class LeaseholdTransport extends Server implements CustomTransportStrategy {
  /** A handler that names `Transport.RMQ` in its decorator runs here too. */
  override transportId: Transport | symbol = Transport.RMQ;
  readonly #options: LeaseholdTransportOptions;
  /** Nest chains the handlers of one event, and before version 11 ends the chain while some still run. */
  readonly #handlers = new Map<string, MessageHandler[]>();
  #channel: Channel | undefined;
  #isClosing = false;

  constructor(options: LeaseholdTransportOptions = {}) {
    super();
    this.#options = options;
    this.initializeDeserializer(options);
    noteThrownErrors();
  }

  override addHandler(pattern: unknown, handler: MessageHandler, isEvent = false, extras = {}): void {
    const route = this.normalizePattern(pattern as string);
    const earlier = isEvent ? (this.#handlers.get(route) ?? []) : [];
    this.#handlers.set(route, [...earlier, handler]);
    if (earlier.length === 0) super.addHandler(pattern, handler, isEvent, extras);
  }

  async listen(callback: (error?: unknown) => void): Promise<void> {
    try {
      this.#channel = await Channel.open((run) => this.#handle(run));
    } catch (error) {
      return callback(error);
    }
    void this.#channel.closed.then(() => this.#shutDown());
    // Nest 10 has no status.
    this._status$?.next("connected");
    callback();
  }

  /** Takes no more jobs, and waits for those that run. */
  async close(): Promise<void> {
    this.#isClosing = true;
    this.#channel?.close();
    await this.#channel?.closed;
  }

  /** The daemon has the connection to RabbitMQ, so this transport has no events. */
  on(): void {}

  unwrap<T>(): T {
    throw new Error("under leasehold, the connection to RabbitMQ is in the daemon and cannot be unwrapped");
  }

  #shutDown(): void {
    if (this.#isClosing) return;
    // After `enableShutdownHooks`, Nest closes the application on this signal and then ends the process.
    if (process.listenerCount("SIGTERM") > 0) endProcess();
    else endProcessSoon();
  }

  async #handle(run: Run): Promise<Reply> {
    if (run.document.jobs) throw new Retry("a Nest handler takes one message, so its job cannot have `batch`");
    const delivery = new Delivery(run);
    const { pattern, data, id } = this.#options.deserializer ? await this.#deserialize(delivery) : this.#read(delivery);
    const patternText = typeof pattern === "string" ? pattern : JSON.stringify(pattern);
    const handlers = this.#handlersOf(patternText);
    if (!handlers) {
      const error = `no Nest handler has the pattern ${patternText}`;
      // A newer replica may have a handler for an event, but a caller cannot wait for that.
      if (id === undefined) throw new Retry(error);
      return rejection(error, JSON.stringify(await this.#serialize({ err: NO_MESSAGE_HANDLER })));
    }

    // The caller gets what the handler and its interceptors return, which a transaction cannot know yet.
    const needsFallback = id !== undefined && run.document.claim !== undefined;
    const stored = needsFallback ? { leasehold_fallback: await this.#serialize(NO_RESPONSE) } : undefined;
    run.storedResultOf = () => stored;

    const context = new LeaseholdContext(delivery, patternText);
    try {
      const packets = await this.#withHooks(context, () => callAll(handlers, data, context, delivery));
      const settlesItself = delivery.usesChannel || (id === undefined && this.#options.noAck === false);
      // Such a handler may have left its work to a callback, which acks when the work is done.
      if (settlesItself && !delivery.settlement && !delivery.thrown.length) await delivery.untilSettled();
      if (id === undefined) return replyToEvent(delivery);
      return replyToRequest(delivery, await Promise.all(disposed(packets).map((each) => this.#serialize(each))));
    } finally {
      delivery.end();
    }
  }

  /** A message that is not Nest's, such as a follow-up or a schedule's, has the job's name as its pattern. */
  #read({ run: { document } }: Delivery): Request {
    const request = document.payload as Request | null;
    return request?.pattern === undefined ? { pattern: document.job, data: request } : request;
  }

  async #deserialize({ job, run }: Delivery): Promise<Request> {
    const body: unknown = job.payload ?? job.body.toString();
    const { pattern, data, id } = (await this.deserializer.deserialize(body, amqplibProperties(job))) as Request;
    return { pattern: pattern ?? run.document.job, data, id };
  }

  #serialize(packet: Packet): unknown {
    if (this.#options.serializer) return this.#options.serializer.serialize(packet);
    return packet.response instanceof RmqRecord ? { ...packet, response: packet.response.data as unknown } : packet;
  }

  #handlersOf(pattern: string): MessageHandler[] | undefined {
    // Finding a route costs a failed `JSON.parse` for a plain pattern, which is its own route.
    const exact = this.#handlers.get(pattern) ?? this.#handlers.get(this.getRouteFromPattern(pattern));
    if (exact || !this.#options.wildcards) return exact;
    return [...this.#handlers].find(([route]) => matchesTopic(route, pattern))?.[1];
  }

  /** Tracers set these hooks, which Nest has had since version 11. */
  #withHooks(context: LeaseholdContext, call: () => Promise<Packet[]>): Promise<Packet[]> {
    if (!this.onProcessingStartHook) return call();
    return new Promise((resolve, reject) => {
      const onEnd = () => this.onProcessingEndHook?.(this.transportId, context);
      const started: unknown = this.onProcessingStartHook(this.transportId, context, () =>
        call().then((packets) => {
          onEnd();
          resolve(packets);
        }),
      );
      if (started instanceof Promise) started.catch(reject);
    });
  }
}

/** Calls every handler of a pattern, and waits for all of them. It returns the packets of the first. */
function callAll(handlers: MessageHandler[], data: unknown, context: LeaseholdContext, delivery: Delivery) {
  const [first, ...others] = handlers as [MessageHandler, ...MessageHandler[]];
  if (others.length === 0) return call(first, [data, context], delivery);
  // With this first argument, the handlers share their request-scoped providers.
  const request = RequestContextHost.create(context.getPattern(), data, context);
  const calls = handlers.map((handler) => call(handler, [request, data, context], delivery));
  return Promise.all(calls).then(([packets]) => packets ?? []);
}

/** Returns a packet for each value that the handler gives, and for its error. It never rejects. */
async function call(handler: MessageHandler, values: unknown[], delivery: Delivery): Promise<Packet[]> {
  const packets: Packet[] = [];
  const fail = (error: unknown, err: unknown) => {
    if (!delivery.thrown.length) delivery.thrown.push(error);
    // Nest's client takes a packet with a falsy `err` for a success.
    packets.push({ err: err || INTERNAL_ERROR });
  };
  let result: unknown;
  try {
    result = await (handler as (...values: unknown[]) => unknown)(...values);
  } catch (error) {
    fail(error, INTERNAL_ERROR);
    return packets;
  }
  if (!isObservable(result)) return [{ response: result }];
  await result.forEach((response) => packets.push({ response })).catch((error) => fail(error, error));
  return packets;
}

/** Marks the last packet, by which the caller knows that no more will come. */
function disposed(packets: Packet[]): Packet[] {
  return [...packets.slice(0, -1), { ...packets.at(-1), isDisposed: true }];
}
