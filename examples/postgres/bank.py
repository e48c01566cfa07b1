"""A plain read and then a write, with no row lock and no table of ids that were seen."""

import os
from typing import Any

import psycopg

import leasehold

READ = "SELECT name, balance FROM accounts WHERE name IN (%s, %s)"
WRITE = "UPDATE accounts SET balance = %s WHERE name = %s"

connection: psycopg.Connection[Any] | None = None


def connected() -> psycopg.Connection[Any]:
    global connection
    if connection is None or connection.closed:
        try:
            connection = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
        except psycopg.OperationalError as error:
            raise leasehold.Unavailable(str(error)) from None
    return connection


def transfer(order: dict[str, Any]) -> None:
    job, database = leasehold.current(), connected()
    with job.transaction(database) as transaction:
        balances = dict(database.execute(READ, (order["from"], order["to"])))
        if balances[order["from"]] < order["amount"]:
            raise leasehold.Reject("the balance is too low")
        balances[order["from"]] -= order["amount"]
        balances[order["to"]] += order["amount"]
        for name, balance in balances.items():
            database.execute(WRITE, (balance, name))
        job.enqueue("receipt", order)
        transaction.result = balances[order["from"]]


def receipt(order: dict[str, Any]) -> None:
    print(f"receipt for {order['id']}")


leasehold.serve(transfer, receipt)
