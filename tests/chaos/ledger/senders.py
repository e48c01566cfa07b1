"""Applications that place an order and send its transfer in one transaction, or fail to.

    senders.py URL WHEN TRANSFER    is a sender that dies `before` or `during` its COMMIT

Each order also takes the next number of a counter just before its commit, and publishes that.
"""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from signal import SIGKILL
from typing import Any

import psycopg

TABLES = """
CREATE TABLE orders (id text PRIMARY KEY);
CREATE TABLE counter AS SELECT 0 AS number;
"""
NUMBERS = "numbers"
ORDERS_PER_SECOND = 3

Order = dict[str, Any]
Connection = psycopg.Connection[Any]


def place(database: Connection, order: Order, linger: float = 0) -> None:
    """All but the COMMIT."""
    database.execute("INSERT INTO orders VALUES (%s)", [order["id"]])
    database.execute("SELECT leasehold.enqueue(%s, %s)", (order["job"], json.dumps(order)))
    time.sleep(linger)
    [[number]] = database.execute("UPDATE counter SET number = number + 1 RETURNING number")
    database.execute("SELECT leasehold.publish('', %s, %s)", (NUMBERS, str(number)))


class Senders:
    """PostgreSQL may crash under any of them. Only its table `orders` says which have committed."""

    def __init__(self, url: str, seed: int, new_order: Callable[[str], Order]) -> None:
        self._url, self._random, self._new_order = url, random.Random(seed), new_order

    def faults(self) -> dict[str, Callable[[float], None]]:
        return {
            "sender: rolls back": partial(self._send, commits=False),
            "sender: commits late": self._send,
            "sender: dies before its commit": partial(self._die, "before"),
            "sender: dies during its commit": partial(self._die, "during"),
        }

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(1 / ORDERS_PER_SECOND):
            self._send(0)

    def _order(self) -> Order:
        job = self._random.choice(["transfer", "batched", "batched"])
        return self._new_order(job) | {"job": job}

    def _send(self, linger: float, *, commits: bool = True) -> None:
        with suppress(psycopg.OperationalError), psycopg.connect(self._url) as database:
            place(database, self._order(), linger)
            if not commits:
                database.rollback()

    def _die(self, when: str, _: float) -> None:
        command = [sys.executable, __file__, self._url, when, json.dumps(self._order())]
        subprocess.run(command, stderr=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    connection = psycopg.connect(sys.argv[1])
    place(connection, json.loads(sys.argv[3]))
    if sys.argv[2] == "during":
        connection.pgconn.send_query(b"COMMIT")
        connection.pgconn.flush()
    os.kill(os.getpid(), SIGKILL)
