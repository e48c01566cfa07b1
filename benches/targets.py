"""What leasehold aims for. A ratio compares medians of one scenario."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from benches.results import Results

PYTHON_PEERS = ("celery", "dramatiq")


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


def linear(replicas: int) -> Target:
    def ratio(results: Results) -> float:
        one = results.median("replicas", "leasehold-x1", "rate")
        return results.median("replicas", f"leasehold-x{replicas}", "rate") / (replicas * one)

    return Target(f"{replicas} replicas, against {replicas} times one", ratio, "at least", 0.9)


def small(title: str, scenario: str, figure: str, bound: float) -> Target:
    def size(results: Results) -> float:
        return results.median(scenario, "leasehold", figure)

    return Target(title, size, "at most", bound, "MiB")


def cold_jobs_sooner(results: Results) -> float:
    best = min(results.median("mixed", peer, "last_cold") for peer in PYTHON_PEERS)
    return best / results.median("mixed", "leasehold", "last_cold")


def memory_growth(results: Results) -> float:
    early = results.median("memory", "leasehold", "early_peak")
    return results.median("memory", "leasehold", "peak") / early


def start_time(results: Results) -> float:
    theirs = results.median("start", "dramatiq", "first_job")
    return results.median("start", "leasehold", "first_job") / theirs


PEER = "against the faster Python peer"
TARGETS = [
    faster(f"Locked, Python handler, {PEER}", "locked", "leasehold-python", PYTHON_PEERS, 4),
    faster(f"Locked, Rust handler, {PEER}", "locked", "leasehold", PYTHON_PEERS, 10),
    faster("Locked, Rust handler, against the bare loop", "locked", "leasehold", ("bare",), 0.8),
    faster(f"One hot key, {PEER}", "hot", "leasehold", PYTHON_PEERS, 6),
    Target("Last cold job, times sooner than the best peer", cold_jobs_sooner, "at least", 10),
    faster("No-op, against apalis-amqp", "noop", "leasehold", ("apalis",), 1),
    faster("No-op, against the bare loop", "noop", "leasehold", ("bare",), 0.8),
    small("Memory when idle", "start", "idle", 20),
    small("Peak memory over 100,000 jobs", "memory", "early_peak", 64),
    small("Peak memory over 1,000,000 jobs", "memory", "peak", 64),
    Target("Peak over 1,000,000 jobs, against that over 100,000", memory_growth, "at most", 1.2),
    Target("Time to the first job, against Dramatiq's", start_time, "at most", 0.5),
    linear(4),
    linear(8),
]


def measured(results: Results) -> Iterator[tuple[Target, float]]:
    for target in TARGETS:
        with suppress(KeyError):
            yield target, target.value(results)
