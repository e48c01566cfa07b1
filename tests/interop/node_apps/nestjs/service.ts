// A microservice as it is written for Nest's own RabbitMQ transport. Only `JobController` knows of leasehold.

import { appendFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

import { Catch, Controller, Module, ParseIntPipe, Scope, UseFilters, UseGuards, UseInterceptors } from "@nestjs/common";
import type { CallHandler, ExecutionContext } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { Ctx, EventPattern, MessagePattern, Payload, RmqContext, RpcException, Transport } from "@nestjs/microservices";
import type { MicroserviceOptions } from "@nestjs/microservices";
import { Defer, Reject } from "leasehold";
import { LeaseholdContext, LeaseholdTransport } from "leasehold/nestjs";
import pg from "pg";
import { concat, EMPTY, map, of, throwError } from "rxjs";

function note(name: string, value: unknown): void {
  appendFileSync(`${name}.notes`, `${JSON.stringify(value)}\n`);
}

@Catch()
class Rewording {
  catch(error: Error) {
    return throwError(() => ({ code: 418, was: error.message }));
  }
}

@Catch()
class Swallowing {
  catch() {
    return of("fallback");
  }
}

const wrapping = {
  intercept: (_: ExecutionContext, next: CallHandler) => next.handle().pipe(map((data) => ({ data }))),
};

const onlyAdmins = {
  canActivate: (context: ExecutionContext) =>
    context.switchToRpc().getContext<RmqContext>().getMessage().properties.headers?.role === "admin",
};

@Controller()
class RequestController {
  @MessagePattern("echo")
  echo(data: unknown) {
    return data;
  }

  @MessagePattern({ role: "math", cmd: "sum" }, Transport.RMQ)
  async sum(@Payload("terms") terms: number[]) {
    return terms.reduce((total, term) => total + term);
  }

  @MessagePattern("orders.*.paid.#")
  wildcard(@Ctx() context: RmqContext) {
    return context.getPattern();
  }

  @MessagePattern("nothing")
  nothing() {}

  @MessagePattern("odd values")
  oddValues() {
    return { nan: NaN, date: new Date(0), err: "only a field" };
  }

  @MessagePattern("stream")
  stream(@Payload() values: number[]) {
    return values.length ? of(...values) : EMPTY;
  }

  @MessagePattern("broken stream")
  brokenStream() {
    return concat(
      of(1),
      throwError(() => new RpcException("broken")),
    );
  }

  @MessagePattern("refuse")
  refuse(@Payload() error: string | object) {
    throw new RpcException(error);
  }

  @MessagePattern("crash")
  async crash() {
    throw new Error("a secret cause");
  }

  @MessagePattern("piped")
  piped(@Payload("n", ParseIntPipe) n: number) {
    return n + 1;
  }

  @MessagePattern("guarded")
  @UseGuards(onlyAdmins)
  @UseInterceptors(wrapping)
  guarded() {
    return "let in";
  }

  @MessagePattern("reworded")
  @UseFilters(Rewording)
  reworded() {
    throw new Error("a teapot");
  }

  @MessagePattern("swallowed")
  @UseFilters(Swallowing)
  swallowed() {
    throw new Error("nobody hears of this");
  }

  @MessagePattern({ cmd: "context" })
  context(@Ctx() context: RmqContext) {
    const message = context.getMessage();
    context.getChannelRef().ack(message);
    const { headers, correlationId } = message.properties;
    const { data, id } = JSON.parse(message.content.toString());
    const { redelivered } = message.fields;
    return [context instanceof RmqContext, context.getPattern(), headers.role, data, id === correlationId, redelivered];
  }
}

@Controller({ scope: Scope.REQUEST })
class ScopedController {
  private calls = 0;

  @MessagePattern("scoped")
  scoped() {
    return ++this.calls;
  }

  @EventPattern("several")
  several(@Payload() data: unknown) {
    note("several", ["scoped", data]);
  }
}

@Controller()
class EventController {
  @EventPattern("several")
  first(@Payload() data: string, @Ctx() context: RmqContext) {
    note("several", ["first", data]);
    if (data === "fails") throw new Error("the first has failed");
    context.getChannelRef().ack(context.getMessage());
  }

  @EventPattern("several")
  async slow(@Payload() data: unknown) {
    await setTimeout(200);
    note("several", ["slow", data]);
  }

  @EventPattern("event")
  event(@Payload() how: string, @Ctx() context: RmqContext) {
    const [channel, message] = [context.getChannelRef(), context.getMessage()];
    note("events", [how, message.fields.redelivered]);
    if (how === "acks" || how === "acks and throws") channel.ack(message);
    if (how === "nacks") channel.nack(message);
    if (how === "rejects") channel.reject(message, false);
    if (how === "nacks later") void setTimeout(50).then(() => channel.nack(message, false, false));
    if (how === "refuses") throw new RpcException({ code: 7 });
    if (how.endsWith("throws")) throw new Error("the event has failed");
    if (how === "streams an error") return throwError(() => new Error("the stream has failed"));
  }

  @EventPattern("acked together")
  ackedTogether(@Payload() isLast: boolean, @Ctx() context: RmqContext) {
    const message = context.getMessage();
    note("together", isLast);
    if (isLast) context.getChannelRef().ack(message, true);
  }

  @EventPattern("filtered event")
  @UseFilters(Swallowing)
  filtered() {
    throw new Error("the filter has swallowed this");
  }
}

@Controller()
class JobController {
  @MessagePattern("add")
  @UseFilters(Rewording)
  add(@Payload() amount: number, @Ctx() context: LeaseholdContext) {
    const job = context.getJob();
    if (!job.deferred) throw new Defer(0);
    job.state.total += amount;
    if (amount === 0) throw new Reject("nothing to add");
    if (amount < 0) throw new RpcException("too little");
    return job.state.total;
  }

  @MessagePattern(["waits", "late"])
  async waits(@Ctx() context: LeaseholdContext) {
    note(context.getPattern(), true);
    await setTimeout(60_000, undefined, { signal: context.getJob().signal }).catch(() => {
      throw new RpcException("the stop has caused this");
    });
  }

  @MessagePattern("enter")
  @UseInterceptors(wrapping)
  async enter(@Payload() entry: string, @Ctx() context: LeaseholdContext) {
    const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
    const entered = await context.getJob().transaction(pool, async (client) => {
      const { rowCount } = await client.query("INSERT INTO entries VALUES ($1)", [entry]);
      if (entry === "bad") throw new RpcException("not that one");
      return rowCount;
    });
    if (entry === "then dies") process.kill(process.pid, "SIGKILL");
    if (entry === "then throws") throw new RpcException("too late");
    if (entry === "then defers") throw new Defer(1);
    return entered;
  }

  onApplicationShutdown() {
    note("shutdown", true);
  }
}

@Module({ controllers: [RequestController, EventController, ScopedController, JobController] })
class ServiceModule {}

// For producers that are not Nest.
const ownFormat = {
  deserializer: {
    deserialize: (data: unknown, properties?: Record<string, string>) => ({
      pattern: properties?.type,
      data,
      id: properties?.correlationId,
    }),
  },
  serializer: { serialize: (packet: { response: unknown }) => ({ answer: packet.response }) },
};

async function main(url?: string, queue?: string) {
  const options = { noAck: false, wildcards: true, ...(process.env.OWN_FORMAT && ownFormat) };
  const own = { transport: Transport.RMQ, options: { ...options, urls: [url], queue, exchange: "amq.topic" } };
  const transport = url ? own : { strategy: new LeaseholdTransport(options) };
  const app = await NestFactory.createMicroservice(ServiceModule, transport as MicroserviceOptions);
  app.enableShutdownHooks();
  await app.listen();
}

void main(...process.argv.slice(2));
