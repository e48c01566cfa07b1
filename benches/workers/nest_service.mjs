// A NestJS service whose one event handler only acks. With a URL, a queue and a prefetch it runs under Nest's own
// transport, and with no arguments under leasehold.

import { fstatSync, openSync, writeSync } from "node:fs";

import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { Ctx, EventPattern, Payload, Transport } from "@nestjs/microservices";
import { LeaseholdTransport } from "leasehold/nestjs";

const TIME_BYTES = 8;
const WRITE_EVERY_MS = 10;

/** The probe of benches/probe.py. Node cannot map a file, so the marks are kept in memory and written out in ranges. */
class Probe {
  constructor(path) {
    this.file = openSync(path, "r+");
    const jobs = fstatSync(this.file).size / (TIME_BYTES + 1);
    this.times = new BigUint64Array(jobs);
    this.runs = new Uint8Array(jobs);
    [this.lowest, this.highest] = [Infinity, -1];
    this.writtenAt = 0;
    setInterval(() => this.write(), WRITE_EVERY_MS).unref();
  }

  mark(n) {
    const now = performance.now();
    this.times[n] = BigInt(Math.round((performance.timeOrigin + now) * 1e6));
    this.runs[n] += 1;
    this.lowest = Math.min(this.lowest, n);
    this.highest = Math.max(this.highest, n);
    // A busy event loop can keep the timer waiting.
    if (now > this.writtenAt + WRITE_EVERY_MS) this.write();
  }

  write() {
    const [first, count] = [this.lowest, this.highest - this.lowest + 1];
    if (count <= 0) return;
    writeSync(this.file, this.times, first * TIME_BYTES, count * TIME_BYTES, first * TIME_BYTES);
    writeSync(this.file, this.runs, first, count, this.times.byteLength + first);
    [this.lowest, this.highest, this.writtenAt] = [Infinity, -1, performance.now()];
  }
}

const probe = new Probe(process.env.BENCH_PROBE);

class WorkController {
  work(data, context) {
    probe.mark(data.n);
    context.getChannelRef().ack(context.getMessage());
  }
}

class WorkModule {}

// These calls are what TypeScript makes of the decorators.
const { prototype } = WorkController;
Payload()(prototype, "work", 0);
Ctx()(prototype, "work", 1);
EventPattern("work")(prototype, "work", Object.getOwnPropertyDescriptor(prototype, "work"));
Controller()(WorkController);
Module({ controllers: [WorkController] })(WorkModule);

const [url, queue, prefetch] = process.argv.slice(2);
const options = {
  urls: [url],
  queue,
  noAck: false,
  noAssert: true,
  prefetchCount: Number(prefetch),
  socketOptions: { connectionOptions: { noDelay: true } },
};
const transport = url ? { transport: Transport.RMQ, options } : { strategy: new LeaseholdTransport({ noAck: false }) };
const app = await NestFactory.createMicroservice(WorkModule, { ...transport, logger: ["error", "warn"] });
await app.listen();
