"""One transfer in PostgreSQL, for the handler and for Celery's task."""

import os
from typing import Any

import psycopg

from benches.probe import Probe

READ = "SELECT name, balance FROM accounts WHERE name IN (%s, %s)"
WRITE = "UPDATE accounts SET balance = %s WHERE name = %s"

probe = Probe(os.environ["BENCH_PROBE"])
database = psycopg.connect(os.environ["BENCH_DATABASE_URL"])


def transfer(work: dict[str, Any], read: str = READ) -> None:
    """The caller commits."""
    probe.mark(work["n"])
    payer, payee = work["key"], f"payee:{work['to']}"
    balances: dict[str, int] = dict(database.execute(read, (payer, payee)).fetchall())
    database.execute(WRITE, (balances[payer] - 1, payer))
    database.execute(WRITE, (balances[payee] + 1, payee))
