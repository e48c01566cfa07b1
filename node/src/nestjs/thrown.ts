/**
 * Notes what a handler has thrown. A transport sees only what Nest's exception filters make of an error: for most
 * errors that is "Internal server error", and a filter may swallow it. Nest has no hook before its filters, so this
 * wraps the method that calls them. It leaves the calls of every other transport as they are.
 */

import { RpcExceptionsHandler } from "@nestjs/microservices/exceptions/rpc-exceptions-handler.js";
import { throwError } from "rxjs";

import { outcomeOf } from "../errors.js";
import { deliveryOf } from "./context.js";

let isWrapped = false;

export function noteThrownErrors(): void {
  if (isWrapped) return;
  isWrapped = true;
  // eslint-disable-next-line @typescript-eslint/unbound-method -- It is called with its own `this` below.
  const { handle } = RpcExceptionsHandler.prototype;
  RpcExceptionsHandler.prototype.handle = function (error, host, ...more) {
    const delivery = host.getArgs().map(deliveryOf).find(Boolean);
    delivery?.thrown.push(error);
    // A `Defer` and its like are meant for leasehold, so no filter logs or replaces them.
    return delivery && outcomeOf(error) ? throwError(() => error) : handle.call(this, error, host, ...more);
  };
}
