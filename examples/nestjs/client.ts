// Another service, which has Nest's own client and knows nothing of leasehold.

import { ClientProxyFactory, Transport } from "@nestjs/microservices";
import { firstValueFrom } from "rxjs";

const [url = "amqp://127.0.0.1", queue = "billing"] = process.argv.slice(2);
// The daemon has declared the queue.
const client = ClientProxyFactory.create({
  transport: Transport.RMQ,
  options: { urls: [url], queue, noAssert: true, persistent: true },
});

await firstValueFrom(client.emit("charge", { chargeId: "c-1", account: "ada", amount: 5 }));
console.log(await firstValueFrom(client.send({ cmd: "quote" }, { amount: 250 })));
await firstValueFrom(client.send({ cmd: "quote" }, { amount: 0 })).catch(console.log);
await client.close();
