"""What leasehold aims for. A ratio compares medians of one scenario."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from benches.coroutines import AT_ONCE
from benches.nestjs import PREFETCHES
from benches.results import Results

PEERS = ("celery", "dramatiq")
BARE = ("bare",)
GROUPED = "leasehold-grouped"
ORDERED = "leasehold-ordered"
REPLICATED = "leasehold-replicated"
DATABASE = "leasehold-database"
BATCHED = "leasehold-batched"
CELERY_TASK = "leasehold-celery"
WITH_EVENTS = "leasehold-celery-events"
WITH_FAIR_BY = "leasehold-fair"
WITH_LIMIT = "leasehold-limit"


@dataclass(frozen=True)
class Target:
    title: str
    #: Raises KeyError if something that it needs was not measured.
    value: Callable[[Results], float]
    side: Literal["at least", "at most"]
    bound: float
    unit: str = "x"

    def is_met(self, value: float) -> bool:
        return value >= self.bound if self.side == "at least" else value <= self.bound


def faster(title: str, scenario: str, ours: str, rivals: tuple[str, ...], bound: float) -> Target:
    def ratio(results: Results) -> float:
        best = max(results.median(scenario, rival, "rate") for rival in rivals)
        return results.median(scenario, ours, "rate") / best

    return Target(title, ratio, "at least", bound)


def linear(replicas: int, bound: float, scenario: str = "replicas") -> Target:
    def ratio(results: Results) -> float:
        one = results.median(scenario, "leasehold-x1", "rate")
        return results.median(scenario, f"leasehold-x{replicas}", "rate") / (replicas * one)

    kind = "ordered replicas" if scenario == "ordered" else "replicas"
    return Target(f"{replicas} {kind}, against {replicas} times one", ratio, "at least", bound)


def against_celerys_pool(pool: str, what: str, figure: str) -> Target:
    def ratio(results: Results) -> float:
        return results.median(pool, CELERY_TASK, figure) / results.median(pool, "celery", figure)

    return Target(f"200 tasks on {pool}: {what}, against Celery's", ratio, "at most", 1)


def small(title: str, scenario: str, figure: str, bound: float) -> Target:
    def size(results: Results) -> float:
        return results.median(scenario, "leasehold", figure)

    return Target(title, size, "at most", bound, "MiB")


def record_size(title: str, scenario: str, contender: str) -> Target:
    def size(results: Results) -> float:
        return results.median(scenario, contender, "record")

    return Target(title, size, "at most", 100, "bytes")


def soon(title: str, contender: str, bound: float) -> Target:
    def seconds(results: Results) -> float:
        return results.median("takeover", contender, "takeover")

    return Target(title, seconds, "at most", bound, "s")


def share(title: str, scenario: str, figure: str, rivals: tuple[str, ...], bound: float) -> Target:
    """For a figure that should be small: ours, as a share of the best rival's."""

    def ratio(results: Results) -> float:
        best = min(results.median(scenario, rival, figure) for rival in rivals)
        return results.median(scenario, "leasehold", figure) / best

    return Target(title, ratio, "at most", bound)


def of_coroutines(figure: str) -> Callable[[Results], float]:
    return lambda results: results.median("coroutines", "leasehold-python", figure)


def memory_growth(results: Results) -> float:
    early = results.median("memory", "leasehold", "early_peak")
    return results.median("memory", "leasehold", "peak") / early


def relay_against_celery(results: Results) -> float:
    celery = results.median("ledger", "celery", "rate")
    return results.median("outbox", "leasehold", "rate") / celery


def outbox_delay(results: Results) -> float:
    direct = results.median("outbox-latency", "leasehold-direct", "p50")
    return results.median("outbox-latency", "leasehold-outbox", "p50") - direct


TARGETS = [
    faster("Locked, against the bare loop", "locked", "leasehold", BARE, 0.9),
    share("Locked, Redis time per job, against the bare loop", "locked", "redis_cpu", BARE, 1.3),
    faster(
        "Locked, Python handler, against the best peer", "locked", "leasehold-python", PEERS, 7.5
    ),
    faster("Locked, one Redis replica, against none", "locked", REPLICATED, ("leasehold",), 0.7),
    faster("Hot key, one Redis replica, against none", "hot", REPLICATED, ("leasehold",), 0.8),
    faster("Hot key, against the bare loop", "hot", "leasehold", BARE, 0.9),
    faster("Hot key, 1 ms away, against the bare loop", "hot-relay", "leasehold", BARE, 1),
    faster("Hot key, grouped, against the best peer", "hot", GROUPED, PEERS, 20),
    faster("Hot key, grouped, 1 ms away, against the best peer", "hot-relay", GROUPED, PEERS, 25),
    faster(
        "Hot key, grouped, Python handler, against the best peer",
        "hot",
        f"{GROUPED}-python",
        PEERS,
        8,
    ),
    faster("Transfers, grouped, against the best peer", "transfers", GROUPED, PEERS, 15),
    faster("Ordered, distinct keys, against unordered", "locked", ORDERED, ("leasehold",), 0.4),
    faster("Ordered, distinct keys, against the best peer", "locked", ORDERED, PEERS, 4.5),
    faster("Ordered, hot key, against the best peer", "hot", ORDERED, PEERS, 2.5),
    faster(
        "Ordered, hot key, grouped, against the best peer", "hot", f"{ORDERED}-grouped", PEERS, 10
    ),
    linear(4, 0.9, "ordered"),
    soon("Next job after a drained sequencer", "leasehold-drained", 1),
    soon("Next job after a killed sequencer, with a lease of 10 s", "leasehold-killed", 12),
    soon("Next job after the broker drops a frozen sequencer", "leasehold-frozen", 2),
    faster("PostgreSQL, against unprotected", "ledger", DATABASE, ("leasehold-unprotected",), 0.85),
    faster("PostgreSQL, against Celery with an inbox", "ledger", DATABASE, ("celery",), 1),
    faster("PostgreSQL, batches of 100, against Celery", "ledger", BATCHED, ("celery",), 8),
    faster("The same from one account, against Celery", "ledger-hot", BATCHED, ("celery",), 8),
    Target("The relay, against Celery's transfers", relay_against_celery, "at least", 10),
    Target("The outbox's delay at p50, beyond a direct publish", outbox_delay, "at most", 50, "ms"),
    faster("Batches of 100, against none", "batches", BATCHED, ("leasehold",), 6),
    faster("No-op, against apalis-amqp", "noop", "leasehold", ("apalis",), 1.05),
    faster("A Celery task, against Celery", "task", CELERY_TASK, ("celery",), 2),
    faster("A Celery task with a lock, against Celery", "task-lock", CELERY_TASK, ("celery",), 4),
    faster("A Celery task with events, against none", "task", WITH_EVENTS, (CELERY_TASK,), 0.7),
    faster("The same with a lock", "task-lock", WITH_EVENTS, (CELERY_TASK,), 0.7),
    against_celerys_pool("threads", "time", "last_end"),
    against_celerys_pool("threads", "memory", "process_peak"),
    against_celerys_pool("gevent", "time", "last_end"),
    against_celerys_pool("gevent", "memory", "process_peak"),
    Target(
        "Coroutines at once in one child", of_coroutines("at_once"), "at least", AT_ONCE, "jobs"
    ),
    Target("That child's threads", of_coroutines("threads"), "at most", 4, "threads"),
    faster(
        "A NestJS handler, against Nest at its best",
        "nestjs",
        "leasehold-nestjs",
        (*PREFETCHES,),
        1.5,
    ),
    small("A replica's own memory when idle", "start", "own", 4),
    small("A replica's own memory at its peak on a hot key", "hot", "own", 12),
    small("Peak memory over 100,000 jobs", "memory", "early_peak", 64),
    small("Peak memory over 1,000,000 jobs", "memory", "peak", 64),
    Target("Peak over 1,000,000 jobs, against that over 100,000", memory_growth, "at most", 1.2),
    record_size("Redis for a remembered job, default id", "records", "leasehold"),
    record_size("Redis for a remembered job, id from a template", "records", "leasehold-own-id"),
    record_size("Redis for each of 1,000,000 remembered jobs", "memory", "leasehold"),
    share("Time to the first job, against Dramatiq's", "start", "first_job", ("dramatiq",), 0.5),
    linear(4, 0.9),
    linear(8, 0.96),
]


def at_most(
    title: str, scenario: str, figure: str, bound: float, unit: str, ours: str = WITH_FAIR_BY
) -> Target:
    def value(results: Results) -> float:
        return results.median(scenario, ours, figure)

    return Target(title, value, "at most", bound, unit)


def within(
    title: str, scenario: str, ours: tuple[str, str], base: tuple[str, str], bound: float
) -> Target:
    """One figure as a multiple of another. Each is named by its contender and its own name."""

    def ratio(results: Results) -> float:
        return results.median(scenario, *ours) / results.median(scenario, *base)

    return Target(title, ratio, "at most", bound)


def little_cost(title: str, scenario: str) -> list[Target]:
    late, early = (WITH_FAIR_BY, "own_late"), (WITH_FAIR_BY, "own_early")
    return [
        faster(f"{title}: rate, against no `fair_by`", scenario, WITH_FAIR_BY, ("leasehold",), 0.9),
        within(f"{title}: memory later, against the first quarter", scenario, late, early, 1.2),
        at_most(f"{title}: copies of a message", scenario, "copies", 2, "copies"),
    ]


FAIR_TARGETS = [
    *(
        within(
            f"Small tenants start, with {setting}, against the bare loop's copy",
            "fair:backlog",
            (ours, "last_small"),
            ("bare", "set_aside"),
            1.5,
        )
        for ours, setting in [(WITH_FAIR_BY, "`fair_by`"), (WITH_LIMIT, "a limit")]
    ),
    at_most("A later small job starts, median", "fair:backlog", "later_median", 40, "ms"),
    at_most("A later small job starts, worst", "fair:backlog", "later_worst", 40, "ms"),
    within(
        "The big tenant's last job, against no `fair_by`",
        "fair:backlog",
        (WITH_FAIR_BY, "last_big"),
        ("leasehold", "last_big"),
        1.1,
    ),
    at_most("Five big tenants: furthest from an equal share", "fair:shares", "off_equal", 20, "%"),
    *little_cost("100,000 tenants", "fair:tenants"),
    *little_cost("Backlog of 1,000,000", "fair:million"),
]


def measured(results: Results, targets: list[Target]) -> Iterator[tuple[Target, float]]:
    for target in targets:
        with suppress(KeyError):
            yield target, target.value(results)
