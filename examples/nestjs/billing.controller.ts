import { Controller, Logger } from "@nestjs/common";
import { Ctx, EventPattern, MessagePattern, Payload, RpcException } from "@nestjs/microservices";
import { LeaseholdContext } from "leasehold/nestjs";

interface Charge {
  chargeId: string;
  account: string;
  amount: number;
}

@Controller()
export class BillingController {
  private readonly logger = new Logger(BillingController.name);

  // This handler is as it was under Nest's own transport.
  @MessagePattern({ cmd: "quote" })
  quote(@Payload("amount") amount: number) {
    if (!(amount > 0)) throw new RpcException("the amount must be above 0");
    return { amount, fee: Math.ceil(amount / 100) };
  }

  // This one uses its job. The config locks the account, so no other charge runs on it meanwhile.
  @EventPattern<string>("charge")
  charge(@Payload() { account, amount }: Charge, @Ctx() context: LeaseholdContext) {
    const { state } = context.getJob();
    state[`account:${account}`] = (state[`account:${account}`] ?? 0) + amount;
    this.logger.log(`charged ${amount} to ${account}`);
  }
}
