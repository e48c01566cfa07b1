"""The job as Celery and Dramatiq run it, with redis-py's Lock."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import redis
from redis.lock import Lock

from benches.probe import Probe

AMQP_URL = os.environ["BENCH_AMQP_URL"]
QUEUE = os.environ["BENCH_QUEUE"]
PREFIX = os.environ["BENCH_PREFIX"]
LOCKED = os.environ["BENCH_LOCKED"] == "yes"
COUNTS = os.environ["BENCH_COUNTS"] == "yes"
REQUEUE = os.environ["BENCH_WHEN_BUSY"] == "requeue"
LOCK_POLL = float(os.environ["BENCH_LOCK_POLL"])
LEASE = 10

Work = dict[str, Any]


class PerThread(threading.local):
    """A connection of its own saves each command a trip through redis-py's pool."""

    def __init__(self) -> None:
        url = os.environ["BENCH_REDIS_URL"]
        self.store = redis.Redis.from_url(url, single_connection_client=LOCKED)


probe = Probe(os.environ["BENCH_PROBE"])
ends = Probe(os.environ["BENCH_ENDS"]) if "BENCH_ENDS" in os.environ else None
thread = PerThread()


def lock_of(key: str) -> Lock:
    return Lock(thread.store, f"{PREFIX}lock:{key}", timeout=LEASE, sleep=LOCK_POLL)


def transfer(work: Work) -> None:
    """The hot key is locked last and released first, so that it is held as briefly as can be."""
    names = [f"{PREFIX}state:{key}" for key in (work["key"], work["to"])]
    with lock_of(work["to"]), lock_of(work["key"]):
        counts = zip(names, thread.store.mget(names), strict=True)
        probe.mark(work["n"])
        thread.store.mset({name: int(count or 0) + 1 for name, count in counts})


def run(work: Work, requeue: Callable[[Work], object]) -> None:
    if not LOCKED:
        probe.mark(work["n"])
        if work["ms"]:
            time.sleep(work["ms"] / 1000)
        if ends:
            ends.mark(work["n"])
        return
    if not COUNTS:
        with lock_of(work["key"]):
            probe.mark(work["n"])
        return
    if "to" in work:
        transfer(work)
        return
    store, key = thread.store, work["key"]
    lock = lock_of(key)
    if not lock.acquire(blocking=not REQUEUE):
        requeue(work)
        return
    try:
        count = int(store.get(f"{PREFIX}state:{key}") or 0)
        probe.mark(work["n"])
        if work["ms"]:
            time.sleep(work["ms"] / 1000)
        store.set(f"{PREFIX}state:{key}", count + 1)
    finally:
        lock.release()
