/** A NestJS transport, under which the handlers of Nest's RabbitMQ transport run unchanged. */

export { LeaseholdContext } from "./context.js";
export { LeaseholdTransport } from "./transport.js";
export type { LeaseholdTransportOptions } from "./transport.js";
