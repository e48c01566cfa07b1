"""What is in the servers, and on the machine, when a chaos run is over."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redis import Redis

from chaos import cache
from chaos.history import DeadLetter, Value
from chaos.processes import processes
from chaos.workload import BANK, COMPOSED, EVENT, NAMESPACE, QUEUES
from rig import Amqp

PREFIX = f"{{{NAMESPACE}}}:"
STATE = f"{PREFIX}state:"
# The kinds of keys that are kept for good.
LASTING = {"state", "meta", "records", "expiries", "epochs", "witnesses", "sessions"}
# A delivery that ends badly leaves entries in these. `stray_receipts` looks into them.
AFTER_CRASHES = {"receipts", "outputs", "taken", "redeliveries"}
# These must be listed in `expiries`.
EXPIRING = {"children", "parent", "burst", "counted", "debounce", "debounced", "schedule"}
# No job is lost or doubled if these are evicted, and they are the only keys that may have a TTL.
DISPENSABLE = {"replica", "replicas", "heard", "questions", "answers", "proof", "marks"}
LOCKS = {"lock", "id", "line", "readers", "limit", "session"}
NO_EXPIRY = -1
# The composed queue has a sequencer too, for its debounced jobs.
ORDER_METAS = {f"{PREFIX}order:{len(queue)}:{queue}:meta" for queue in (BANK, COMPOSED)}
ORDER_QUEUES = [
    f"{queue}.{name}" for queue in (BANK, COMPOSED) for name in ("waiting", "parked", "ordered")
]
# The workload's delays are short: at most 100 ms x 2^9.
DELAYS = [100 * 2**rung for rung in range(10)]


def _keys(redis: Redis, pattern: str) -> list[str]:
    return [str(key) for key in redis.keys(pattern)]


def state(redis: Redis) -> dict[str, Any]:
    keys = _keys(redis, f"{STATE}*")
    values = zip(keys, redis.mget(keys) if keys else [], strict=True)
    return {key.removeprefix(STATE): json.loads(value) for key, value in values if value}


def balances(redis: Redis) -> dict[str, Value]:
    """The state without that of the composed jobs."""
    return {key: value for key, value in state(redis).items() if not key.startswith(COMPOSED)}


def take_dead_letters(amqp: Amqp) -> Iterator[DeadLetter]:
    for queue in (f"{queue}.dead" for queue in QUEUES):
        for letter in amqp.take(queue, amqp.depth(queue)):
            reason = letter.headers.get("leasehold-reason", "given up by the broker")
            attempts = letter.headers.get("leasehold-attempts", 0)
            error = letter.headers.get("leasehold-error", "")
            yield DeadLetter(letter.payload["id"], reason, attempts, error)


def subscribe_to_events(amqp: Amqp) -> None:
    amqp.declare(EVENT["routing_key"])
    with amqp.channel() as channel:
        channel.queue_bind(EVENT["routing_key"], EVENT["exchange"])


def take_events(amqp: Amqp) -> list[str]:
    """The names of the runs that have published one, in the order of their arrival."""
    queue = EVENT["routing_key"]
    return [event.payload for event in amqp.take(queue, amqp.depth(queue))]


def stray_messages(amqp: Amqp) -> Iterator[str]:
    for work in [*QUEUES, *filter(amqp.exists, [COMPOSED, *ORDER_QUEUES])]:
        delays = [f"{work}.delay.{delay}" for delay in reversed(DELAYS)]
        for queue in [*delays, work, *amqp.overflow_queues(work)]:
            if depth := amqp.depth(queue):
                yield f"{depth} messages in {queue}"


def _kind(key: str) -> str:
    return key.removeprefix(PREFIX).partition(":")[0]


def stray_locks(redis: Redis) -> Iterator[str]:
    """The keys that no idle fleet needs."""
    return (key for key in _keys(redis, f"{PREFIX}*") if _kind(key) in LOCKS)


def stray_keys(redis: Redis) -> Iterator[str]:
    """For a fleet that has finished its work and stopped."""
    keys = [key for key in _keys(redis, "*") if not key.startswith(cache.PREFIX)]
    lives = redis.pipeline(transaction=False)
    for key in keys:
        lives.ttl(key)
    listed = set(redis.zrange(f"{PREFIX}expiries", 0, -1))
    for key, life in zip(keys, lives.execute(), strict=True):
        kind = _kind(key)
        if (kind in DISPENSABLE) == (life == NO_EXPIRY):
            yield f"the Redis key {key}, with a TTL of {life}"
        elif kind in EXPIRING and key not in listed:
            yield f"the Redis key {key}, which is not listed to expire"
        elif (
            kind not in LASTING | AFTER_CRASHES | EXPIRING | DISPENSABLE and key not in ORDER_METAS
        ):
            yield f"the Redis key {key}"


def receipts(redis: Redis) -> list[str]:
    """Each begins with two words that name its message, and then its time in milliseconds."""
    return [str(member) for member in redis.zrange(f"{PREFIX}receipts", 0, -1)]


def stray_receipts(redis: Redis, calm_since: float) -> Iterator[str]:
    """
    No replica has been killed after `calm_since`, which is in Unix seconds. A busy machine can
    still cost a sequencer its lease, and the receipts of its deliveries then say so.
    """
    by_message: dict[str, list[str]] = defaultdict(list)
    for receipt in receipts(redis):
        by_message[" ".join(receipt.split()[:2])].append(receipt)
    for found in by_message.values():
        is_late = all(int(receipt.split()[2]) / 1000 > calm_since for receipt in found)
        if is_late and not any(receipt.endswith((" ended", " kept")) for receipt in found):
            yield f"the receipts of a message that met no fault: {found}"
        elif all(receipt.endswith(" settled") for receipt in found):
            yield f"the receipts of a message that is settled: {found}"
    for message in sorted(set(map(str, redis.hkeys(f"{PREFIX}outputs"))) - by_message.keys()):
        yield f"the outputs of {message}, which has no receipt"


def stray_handlers(log: Path) -> Iterator[str]:
    for process in processes():
        if f"handler.py {log}" in process.command:
            yield f"the handler process {process.pid}"
