import { Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import type { MicroserviceOptions } from "@nestjs/microservices";
import { LeaseholdTransport } from "leasehold/nestjs";

import { BillingController } from "./billing.controller.js";

@Module({ controllers: [BillingController] })
class BillingModule {}

const app = await NestFactory.createMicroservice<MicroserviceOptions>(BillingModule, {
  strategy: new LeaseholdTransport(),
});
await app.listen();
