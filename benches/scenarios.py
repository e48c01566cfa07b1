"""What is measured. Each contender gets enough jobs for two or three seconds on two cores."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from benches import coroutines, fair, ledger, measures, nestjs, outbox
from benches.contenders import Apalis, Bare, Celery, Contender, Dramatiq, Leasehold, LeaseholdCelery
from benches.measures import Figures
from benches.run import Load, Run
from benches.takeover import LostSequencer, takeover


@dataclass(frozen=True)
class Scenario:
    title: str
    load: Load
    measure: Callable[[Run], Figures]
    #: By name: who runs, and how many jobs.
    entries: dict[str, tuple[Contender, int]]
    once: bool = False
    #: Contenders whose runs are so short that each repeat has three of them.
    thrice: tuple[str, ...] = ()


def pool_of_8(replicas: int, *, ordered: bool = False) -> tuple[Contender, int]:
    pool = {"pool": {"concurrency": 8}}
    return Leasehold(replicas, ordered=ordered, settings=pool), (
        1000 if ordered else 400
    ) * replicas


def tasks_at_once(pool: str) -> Scenario:
    return Scenario(
        f"200 Celery tasks of half a second at once, on {pool}",
        Load(locked=False, cold_ms=500),
        measures.burst,
        {
            "leasehold-celery": (LeaseholdCelery(pool=pool, concurrency=200), 200),
            "celery": (Celery(replicas=1, prefetch=4, pool=pool, concurrency=200), 200),
        },
    )


POOL_OF_8 = Leasehold(settings={"pool": {"concurrency": 8}})
GROUPED = Leasehold(replicas=2, grouped=True)
# Order without a sequencer: a single consumer that runs a job at a time.
ONE_AT_A_TIME = Leasehold(settings={"pool": {"concurrency": 1}})

SCENARIOS = {
    "locked": Scenario(
        "Locked read-modify-write on distinct keys",
        Load(),
        measures.drain,
        {
            "leasehold": (Leasehold(), 40_000),
            "leasehold-replicated": (Leasehold(has_redis_replica=True), 40_000),
            "leasehold-python": (Leasehold(python=True), 24_000),
            "leasehold-ordered": (Leasehold(ordered=True), 16_000),
            "leasehold-single": (ONE_AT_A_TIME, 10_000),
            "bare": (Bare(), 40_000),
            "celery": (Celery(), 2_500),
            "dramatiq": (Dramatiq(threads=8), 3_000),
        },
    ),
    "hot": Scenario(
        "One hot key, two replicas",
        Load(hot_every=1),
        measures.drain,
        {
            "leasehold": (Leasehold(replicas=2), 10_000),
            "leasehold-replicated": (Leasehold(replicas=2, has_redis_replica=True), 10_000),
            "leasehold-grouped": (GROUPED, 36_000),
            "leasehold-grouped-python": (replace(GROUPED, python=True), 16_000),
            "leasehold-ordered": (Leasehold(replicas=2, ordered=True), 8_000),
            "leasehold-ordered-grouped": (replace(GROUPED, ordered=True), 24_000),
            "leasehold-single": (ONE_AT_A_TIME, 10_000),
            "bare": (Bare(replicas=2, pool=1), 10_000),
            "celery": (Celery(), 2_000),
            "dramatiq": (Dramatiq(), 1_600),
        },
    ),
    "hot-relay": Scenario(
        "One hot key, two replicas, Redis 1 ms away",
        Load(hot_every=1, relay_ms=1),
        measures.drain_through_relay,
        {
            "leasehold": (Leasehold(replicas=2), 1_800),
            "leasehold-grouped": (GROUPED, 24_000),
            "bare": (Bare(replicas=2, pool=1), 1_000),
            "celery": (Celery(), 600),
            "dramatiq": (Dramatiq(), 600),
        },
    ),
    "transfers": Scenario(
        "Transfers from one hot account to 10,000 others, two replicas",
        Load(hot_every=1, payees=10_000),
        measures.drain,
        {
            "leasehold": (Leasehold(replicas=2), 6_000),
            "leasehold-grouped": (GROUPED, 20_000),
            "celery": (Celery(), 1_500),
            "dramatiq": (Dramatiq(), 1_300),
        },
    ),
    "ledger": Scenario(
        "Transfers in PostgreSQL with psycopg, to 1,000 accounts, four processes",
        Load(counts=False, payees=1_000),
        ledger.drain,
        {
            "leasehold-database": (ledger.LeaseholdLedger(), 5_000),
            "leasehold-unprotected": (ledger.LeaseholdLedger(is_protected=False), 6_000),
            "leasehold-batched": (ledger.LeaseholdLedger(batch=100), 25_000),
            "celery": (ledger.CeleryLedger(), 4_000),
        },
    ),
    "ledger-hot": Scenario(
        "The same transfers, all from one account",
        Load(counts=False, payees=1_000, hot_every=1),
        ledger.drain,
        {
            "leasehold-batched": (ledger.LeaseholdLedger(batch=100), 25_000),
            "celery": (ledger.CeleryLedger(), 3_000),
        },
    ),
    "outbox": Scenario(
        "Relaying a backlog of those transfers from the outbox to a paused queue",
        Load(counts=False, payees=1_000),
        outbox.backlog,
        {"leasehold": (outbox.Sender(), 100_000)},
    ),
    "outbox-latency": Scenario(
        "From an application's commit or publish to the start of its transfer, at light load",
        Load(counts=False, payees=1_000),
        outbox.latency,
        {
            "leasehold-outbox": (outbox.Sender(), 250),
            "leasehold-direct": (outbox.Sender(is_direct=True), 250),
        },
    ),
    "mixed": Scenario(
        "500 hot jobs of 5 ms mixed with 500 cold",
        Load(hot_every=2, hot_ms=5),
        measures.last_cold_job,
        {
            "leasehold": (Leasehold(), 1_000),
            # In a deep window, cold jobs would wait behind the hot ones that their worker runs.
            "celery": (Celery(prefetch=16, when_busy="requeue"), 1_000),
            "dramatiq": (Dramatiq(threads=8, when_busy="requeue"), 1_000),
        },
    ),
    "noop": Scenario(
        "No-op job",
        Load(locked=False),
        measures.drain,
        {
            "leasehold": (Leasehold(), 80_000),
            "apalis": (Apalis(), 80_000),
            "bare": (Bare(), 80_000),
            "celery": (Celery(), 8_000),
            "dramatiq": (Dramatiq(), 15_000),
        },
    ),
    "task": Scenario(
        "An unchanged no-op Celery task, two processes",
        Load(locked=False),
        measures.drain,
        {
            "leasehold-celery": (LeaseholdCelery(), 48_000),
            "leasehold-celery-events": (LeaseholdCelery(sends_events=True), 48_000),
            "celery": (Celery(), 16_000),
        },
    ),
    "task-lock": Scenario(
        "The same task under a lock, on distinct keys",
        Load(counts=False),
        measures.drain,
        {
            "leasehold-celery": (LeaseholdCelery(), 30_000),
            "leasehold-celery-events": (LeaseholdCelery(sends_events=True), 30_000),
            "celery": (Celery(), 4_000),
        },
    ),
    "threads": tasks_at_once("threads"),
    "gevent": tasks_at_once("gevent"),
    "coroutines": Scenario(
        "1,000 Python coroutines of two seconds at once, in one child",
        Load(locked=False, cold_ms=2_000),
        coroutines.at_once,
        {"leasehold-python": (coroutines.OneLoop(), coroutines.AT_ONCE)},
    ),
    "nestjs": Scenario(
        "An unchanged no-op NestJS event handler that acks, one process",
        Load(locked=False),
        nestjs.drain,
        {
            "leasehold-nestjs": (nestjs.LeaseholdNest(), 80_000),
            **{
                name: (nestjs.Nest(prefetch=prefetch), 60_000)
                for name, prefetch in nestjs.PREFETCHES.items()
            },
        },
    ),
    "replicas": Scenario(
        "Locked jobs of 50 ms, pool of 8",
        Load(cold_ms=50),
        measures.drain,
        {f"leasehold-x{replicas}": pool_of_8(replicas) for replicas in (1, 4, 8)},
        # Its jobs' sleep sets its pace, so repeats differ by about a hundredth.
        once=True,
    ),
    "ordered": Scenario(
        "Ordered jobs of 50 ms on 1,000 keys, pool of 8",
        Load(cold_ms=50, payees=1_000, only_payees=True),
        measures.drain,
        {
            "leasehold-x1": pool_of_8(1, ordered=True),
            "leasehold-x4": pool_of_8(4, ordered=True),
            "leasehold-unordered-x4": pool_of_8(4),
            "leasehold-single": (ONE_AT_A_TIME, 60),
        },
        once=True,
    ),
    "takeover": Scenario(
        "An ordered queue loses its sequencer",
        Load(),
        takeover,
        {
            "leasehold-drained": (LostSequencer(), 100),
            "leasehold-killed": (LostSequencer(ends_by=signal.SIGKILL), 100),
            "leasehold-frozen": (LostSequencer(ends_by=signal.SIGSTOP), 100),
        },
        once=True,
    ),
    "batches": Scenario(
        "A handler that takes 5 ms a call, pool of 8, with and without batches of 100",
        Load(locked=False, cold_ms=5),
        measures.drain,
        {
            "leasehold": (POOL_OF_8, 4_000),
            "leasehold-batched": (replace(POOL_OF_8, batch=100), 80_000),
        },
    ),
    "latency": Scenario(
        f"Publish to start, at {measures.LIGHT_RATE} locked jobs a second",
        Load(),
        measures.latency,
        {
            "leasehold": (Leasehold(), 500),
            "leasehold-python": (Leasehold(python=True), 500),
            "celery": (Celery(), 500),
            "dramatiq": (Dramatiq(), 500),
        },
    ),
    "start": Scenario(
        "Start-up and idle memory, one worker",
        Load(),
        measures.start_up,
        {
            "leasehold": (Leasehold(), 1),
            "celery": (Celery(replicas=1), 1),
            "dramatiq": (Dramatiq(replicas=1), 1),
        },
    ),
    "records": Scenario(
        "100,000 remembered jobs on 1,000 keys",
        Load(payees=1_000, only_payees=True),
        measures.records,
        {
            "leasehold": (Leasehold(), 100_000),
            "leasehold-own-id": (Leasehold(id="${payload.n}"), 100_000),
        },
        once=True,
    ),
    "memory": Scenario(
        "1,000,000 locked jobs on distinct keys",
        Load(),
        measures.memory,
        {"leasehold": (Leasehold(), 1_000_000)},
        once=True,
    ),
}

WITH_FAIR_BY = fair.SharedQueue(is_fair=True)
WITHOUT = fair.SharedQueue()
UNLOCKED = Load(locked=False)

# These are a part of their own, which is run and written without the scenarios above.
FAIR = {
    "fair:backlog": Scenario(
        "20,000 jobs of 20 ms of one tenant, and then those of small tenants",
        UNLOCKED,
        fair.backlog,
        {
            "bare": (fair.BareCopy(), 20_000),
            "leasehold-fair": (WITH_FAIR_BY, 20_000),
            "leasehold-limit": (fair.SharedQueue(limit=8), 20_000),
            "leasehold": (WITHOUT, 20_000),
            "celery": (fair.CeleryPool(), 20_000),
        },
        thrice=("bare",),
    ),
    "fair:shares": Scenario(
        "Shares of handler time for five big tenants, whose jobs take from 5 to 500 ms",
        UNLOCKED,
        fair.shares,
        {
            "leasehold-fair": (WITH_FAIR_BY, fair.SHARES_JOBS),
            "leasehold": (WITHOUT, fair.SHARES_JOBS),
            "celery": (fair.CeleryPool(), fair.SHARES_JOBS),
        },
    ),
    "fair:tenants": Scenario(
        "100,000 tenants with a no-op job each",
        UNLOCKED,
        fair.many_tenants,
        {
            "leasehold-fair": (WITH_FAIR_BY, 100_000),
            "leasehold": (WITHOUT, 100_000),
            "celery": (Celery(), 8_000),
        },
        thrice=("leasehold-fair", "leasehold"),
    ),
    "fair:million": Scenario(
        "A backlog of 1,000,000 jobs of 20 ms of one tenant",
        UNLOCKED,
        fair.huge_backlog,
        {
            "leasehold-fair": (WITH_FAIR_BY, 1_000_000),
            # These two never look beyond their window, so they get a backlog that is sent sooner.
            "leasehold": (WITHOUT, 100_000),
            "celery": (fair.CeleryPool(), 100_000),
        },
    ),
    "fair:ordered": Scenario(
        "An ordered queue with 20 keys, and 1,000 jobs of 200 ms for each, sent key by key",
        Load(),
        fair.key_by_key,
        {"leasehold-ordered": (fair.SharedQueue(ordered=True, slots=64), fair.ORDERED_JOBS)},
    ),
}
