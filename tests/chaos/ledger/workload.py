"""The ledger's tables and jobs, and the producer of its transfers."""

import json
import random
import sys
import threading
from collections import deque
from pathlib import Path

import pika
from pika.adapters.blocking_connection import BlockingChannel

from chaos.clients import stay_connected
from chaos.ledger.checker import Books, Transfer
from chaos.workload import BANK, LEASE, NAMESPACE, RECEIPTS
from rig import Config

HANDLER = Path(__file__).with_name("handler.py")
ACCOUNTS = [f"account:{number}" for number in range(24)]
TABLES = """
CREATE TABLE accounts (name text PRIMARY KEY, balance bigint NOT NULL DEFAULT 0);
CREATE TABLE entries (id text, began float8);
CREATE TABLE receipts (id text);
"""
# The timeout of a call of the endpoint.
TIMEOUT = 1.0
JOBS_PER_SECOND = 6
# A machine that falls this many jobs behind gets no more, so that the run ends on time.
BACKLOG = 60
SENT_TWICE = 0.1


def handler_command(url: str, folder: Path) -> list[str]:
    return [sys.executable, str(HANDLER), url, str(folder)]


def config(command: list[str], endpoint: str) -> Config:
    """All but the servers' addresses."""

    def job(name: str, attempts: int = 1000, **settings: object) -> Config:
        return {
            "queue": BANK,
            "type": name,
            "id": "${payload.id}",
            "write": ["${payload.from}", "${payload.to}"],
            "database": "ledger",
            "remember": "1day",
            "retry": {"attempts": attempts, "delay": "100ms", "max_delay": "400ms"},
            "handler": "child",
        } | settings

    over_http: Config = {"handler": "endpoint", "timeout": f"{TIMEOUT}s"}
    return {
        "namespace": NAMESPACE,
        "admin": {"listen": "127.0.0.1:0"},
        "log": {"format": "json"},
        "pool": {"concurrency": 8},
        "locks": {"lease": f"{LEASE * 1000:.0f}ms", "max_wait": "2s"},
        "shutdown": {"drain": "300ms"},
        "handlers": {
            "child": {"kind": "process", "command": command, "in_flight": 8},
            "endpoint": {"kind": "http", "url": endpoint, "input": "job"},
        },
        "jobs": {
            "transfer": job("transfer"),
            "batched": job("batched", batch={"size": 5, "wait": "300ms"}),
            "wire": job("wire", **over_http),
            "late": job("late", 1, **over_http),
            # Its handler answers `done`, and never calls leasehold.commit.
            "uncommitted": job("uncommitted"),
            "receipt": job("receipt", queue=RECEIPTS, id="${properties.message_id}", write=[]),
        },
    }


class Producer:
    """Sends transfers at a steady rate. Some are sent twice, as is any that is not confirmed."""

    def __init__(self, seed: int, books: Books) -> None:
        # How many transfers have ended, as far as the caller has seen.
        self.ended = 0
        self._random, self._books = random.Random(seed), books
        self._pending: deque[tuple[str, Transfer]] = deque()
        self._lock = threading.Lock()

    def new_transfer(self, kind: str, **more: object) -> Transfer:
        with self._lock:
            source, target = self._random.sample(ACCOUNTS, 2)
            id, amount = f"{kind}-{len(self._books.sent)}", self._random.randint(1, 999)
            transfer = {"id": id, "from": source, "to": target, "amount": amount, **more}
            self._books.sent[id] = transfer
            return transfer

    def add(self, kind: str, **more: object) -> Transfer:
        transfer = self.new_transfer(kind, **more)
        self._pending.append((kind, transfer))
        return transfer

    def add_uncommitted(self, _: float) -> None:
        self.add("uncommitted", dies="uncommitted")

    def add_rivals(self, kind: str) -> None:
        """Transfers between the same two accounts: one for each replica, as a rule."""
        first = self.add(kind)
        for _ in range(2):
            self.add(kind, **{side: first[side] for side in ("from", "to")})

    def run(self, url: str, stop: threading.Event) -> None:
        stay_connected([url], stop, lambda channel: self._publish(channel, stop))

    def _publish(self, channel: BlockingChannel, stop: threading.Event) -> None:
        channel.confirm_delivery()
        while not stop.wait(1 / JOBS_PER_SECOND):
            if len(self._books.confirmed) + len(self._books.orders) - self.ended < BACKLOG:
                kind = self._random.choice(["transfer", "batched", "wire"])
                transfer = self.add(kind)
                if self._random.random() < SENT_TWICE:
                    self._pending.append((kind, transfer))
            while self._pending:
                kind, transfer = self._pending[0]
                properties = pika.BasicProperties(delivery_mode=2, type=kind)
                channel.basic_publish("", BANK, json.dumps(transfer), properties, mandatory=True)
                self._books.confirmed.add(transfer["id"])
                self._pending.popleft()
