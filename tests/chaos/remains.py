"""What is in the servers, and on the machine, when a chaos run is over."""

import json
from collections.abc import Iterator
from pathlib import Path

from redis import Redis

from chaos.history import DeadLetter, Value
from chaos.processes import processes
from chaos.workload import BANK, COMPOSED, NAMESPACE, QUEUES
from rig import Amqp

PREFIX = f"{{{NAMESPACE}}}:"
STATE = f"{PREFIX}state:"
# Kept for good, and kept for a time. Any other key belongs to a lock or a replica.
LASTING = {"state", "meta"}
EXPIRING = {"done", "receipt", "marks", "children", "parent", "debounced", "schedule", "heard"}
NO_EXPIRY = -1
ORDER_META = f"{PREFIX}order:{len(BANK)}:{BANK}:meta"
ORDER_QUEUES = [f"{BANK}.{name}" for name in ("waiting", "parked", "ordered")]
# The workload's delays are short: at most 100 ms x 2^9.
DELAYS = [100 * 2**rung for rung in range(10)]


def state(redis: Redis) -> dict[str, Value]:
    keys = redis.scan_iter(f"{STATE}*", count=5000)
    return {key.removeprefix(STATE): json.loads(redis.get(key) or "") for key in keys}


def take_dead_letters(amqp: Amqp) -> Iterator[DeadLetter]:
    for queue in (f"{queue}.dead" for queue in QUEUES):
        for letter in amqp.take(queue, amqp.depth(queue)):
            reason = letter.headers.get("leasehold-reason", "given up by the broker")
            attempts = letter.headers.get("leasehold-attempts", 0)
            error = letter.headers.get("leasehold-error", "")
            yield DeadLetter(letter.payload["id"], reason, attempts, error)


def stray_messages(amqp: Amqp) -> Iterator[str]:
    for work in [*QUEUES, *filter(amqp.exists, [COMPOSED, *ORDER_QUEUES])]:
        for queue in [*(f"{work}.delay.{delay}" for delay in reversed(DELAYS)), work]:
            if depth := amqp.depth(queue):
                yield f"{depth} messages in {queue}"


def stray_keys(redis: Redis) -> Iterator[str]:
    keys = [key for key in redis.scan_iter(count=5000) if key != ORDER_META]
    lives = redis.pipeline(transaction=False)
    for key in keys:
        lives.ttl(key)
    for key, life in zip(keys, lives.execute(), strict=True):
        kind = key.removeprefix(PREFIX).partition(":")[0]
        if kind not in LASTING and (kind not in EXPIRING or life == NO_EXPIRY):
            yield f"the Redis key {key}, with a TTL of {life}"


def stray_handlers(log: Path) -> Iterator[str]:
    for process in processes():
        if f"handler.py {log}" in process.command:
            yield f"the handler process {process.pid}"
