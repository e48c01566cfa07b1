// Nothing can stop a request that has timed out. But its claim is revoked, so it cannot commit.

import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import pg from "pg";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
pool.on("error", console.error);
pool.on("connect", (client) => client.on("error", console.error));

const READ = "SELECT name, balance FROM accounts WHERE name IN ($1, $2)";
const WRITE = "UPDATE accounts SET balance = $1 WHERE name = $2";

// Returns the status of the answer.
async function transfer(database, { from, to, amount }, claim) {
  await database.query("BEGIN");
  const { rows } = await database.query(READ, [from, to]);
  const balances = new Map(rows.map((row) => [row.name, BigInt(row.balance)]));
  if (balances.get(from) < amount) {
    await database.query("ROLLBACK");
    return 422;
  }
  balances.set(from, balances.get(from) - BigInt(amount));
  balances.set(to, balances.get(to) + BigInt(amount));
  for (const [name, balance] of balances) await database.query(WRITE, [balance, name]);
  const outputs = JSON.stringify({ result: Number(balances.get(from)) });
  await database.query("SELECT leasehold.commit($1, $2)", [claim, outputs]);
  await database.query("COMMIT");
  return 204;
}

createServer(async (request, response) => {
  let database;
  try {
    const order = await json(request);
    database = await pool.connect();
    response.statusCode = await transfer(database, order, request.headers["leasehold-claim"]);
    database.release();
  } catch (error) {
    console.error(error);
    database?.release(true); // Closing the connection rolls its transaction back.
    response.statusCode = 500;
  }
  response.end();
}).listen(process.argv[2] ?? 8080, "127.0.0.1");
