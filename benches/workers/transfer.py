"""Transfers in PostgreSQL, for the handler and for Celery's task."""

import os
from typing import Any

import psycopg

from benches.probe import Probe

READ = "SELECT name, balance FROM accounts WHERE name IN (%s, %s)"
WRITE = "UPDATE accounts SET balance = %s WHERE name = %s"
READ_ALL = "SELECT name, balance FROM accounts WHERE name = ANY (%s)"
WRITE_ALL = """
UPDATE accounts SET balance = new.balance FROM unnest(%s::text[], %s::bigint[]) new (name, balance)
WHERE accounts.name = new.name
"""

probe = Probe(os.environ["BENCH_PROBE"])
database = psycopg.connect(os.environ["BENCH_DATABASE_URL"])


def transfer(work: dict[str, Any], read: str = READ) -> None:
    """The caller commits."""
    probe.mark(work["n"])
    payer, payee = work["key"], f"payee:{work['to']}"
    balances: dict[str, int] = dict(database.execute(read, (payer, payee)).fetchall())
    database.execute(WRITE, (balances[payer] - 1, payer))
    database.execute(WRITE, (balances[payee] + 1, payee))


def transfer_all(works: list[dict[str, Any]]) -> None:
    """As `transfer`, with one read and one write for a whole batch."""
    pairs = [(work["key"], f"payee:{work['to']}") for work in works]
    names = [name for pair in pairs for name in pair]
    balances: dict[str, int] = dict(database.execute(READ_ALL, (names,)).fetchall())
    for work, (payer, payee) in zip(works, pairs, strict=True):
        probe.mark(work["n"])
        balances[payer] -= 1
        balances[payee] += 1
    database.execute(WRITE_ALL, (list(balances), list(balances.values())))
