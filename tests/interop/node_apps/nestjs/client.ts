// Sends the requests in its last argument with Nest's own client, and prints what came of each.

import { ClientProxyFactory, RmqRecordBuilder, Transport } from "@nestjs/microservices";

type Request = [pattern: unknown, data: unknown, headers?: Record<string, string>];

async function main(url: string, queue: string, requests: string) {
  const client = ClientProxyFactory.create({ transport: Transport.RMQ, options: { urls: [url], queue, noAssert: true } });
  await client.connect();

  async function send([pattern, data, headers]: Request) {
    const values: unknown[] = [];
    const record = headers ? new RmqRecordBuilder(data).setOptions({ headers }).build() : data;
    try {
      await client.send(pattern, record).forEach((value) => values.push(value));
      return { values };
    } catch (error) {
      return { values, error };
    }
  }

  console.log(JSON.stringify(await Promise.all(JSON.parse(requests).map(send))));
  await client.close();
}

void main(process.argv[2], process.argv[3], process.argv[4]);
