"""What is measured. Each contender gets enough jobs for two or three seconds on two cores."""

from collections.abc import Callable
from dataclasses import dataclass

from benches import measures
from benches.contenders import Apalis, Bare, Celery, Contender, Dramatiq, Leasehold
from benches.measures import Figures
from benches.run import Load, Run


@dataclass(frozen=True)
class Scenario:
    title: str
    load: Load
    measure: Callable[[Run], Figures]
    #: By name: who runs, and how many jobs.
    entries: dict[str, tuple[Contender, int]]
    once: bool = False


def pool_of_8(replicas: int) -> tuple[Contender, int]:
    return Leasehold(replicas, settings={"pool": {"concurrency": 8}}), 400 * replicas


SCENARIOS = {
    "locked": Scenario(
        "Locked read-modify-write on distinct keys",
        Load(),
        measures.drain,
        {
            "leasehold": (Leasehold(), 40_000),
            "leasehold-python": (Leasehold(python=True), 24_000),
            "bare": (Bare(), 40_000),
            "celery": (Celery(), 3_500),
            "dramatiq": (Dramatiq(threads=8), 4_500),
        },
    ),
    "hot": Scenario(
        "One hot key, two replicas",
        Load(hot_every=1),
        measures.drain,
        {
            "leasehold": (Leasehold(replicas=2), 14_000),
            "bare": (Bare(replicas=2, pool=1), 14_000),
            "celery": (Celery(), 2_500),
            "dramatiq": (Dramatiq(), 2_500),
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
            "celery": (Celery(), 9_000),
            "dramatiq": (Dramatiq(), 20_000),
        },
    ),
    "replicas": Scenario(
        "Locked jobs of 50 ms, pool of 8",
        Load(cold_ms=50),
        measures.drain,
        {f"leasehold-x{replicas}": pool_of_8(replicas) for replicas in (1, 4, 8)},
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
    "memory": Scenario(
        "1,000,000 locked jobs on distinct keys",
        Load(),
        measures.memory,
        {"leasehold": (Leasehold(), 1_000_000)},
        once=True,
    ),
}
