"""Evidence that a chaos run has set jobs aside."""

import re
import threading
from collections import Counter
from contextlib import suppress
from http.client import HTTPException

from chaos.replica import Replica
from chaos.workload import BANK, FLOOD_JOBS
from rig import Amqp

QUEUES_USED = "overflow queues used"
COPIES = "copies of waiting jobs, set aside or past max_wait, at least"
MOVES = "moves of waiting jobs by a sequencer, at least"
# What the samples of each figure look like. Composed jobs are deferred for reasons of their own.
SAMPLES = {
    COPIES: rf'jobs_total(?=.*job_name="(?:{"|".join(FLOOD_JOBS)})")(?=.*outcome="deferred")',
    MOVES: rf'order_moves_total(?=.*queue="{BANK}")',
}


class OverflowWatch:
    def __init__(self) -> None:
        # A daemon's counters end with it, so this has the last ones seen, by its log file.
        self._counters: dict[object, Counter[str]] = {}
        self._queues_used = 0

    def follow(self, replica: Replica, stop: threading.Event) -> None:
        """Each replica needs a thread for this, as a frozen one does not answer."""
        while not stop.wait(1):
            daemon = replica.daemon
            with suppress(OSError, HTTPException, AssertionError):
                self._counters[daemon.log_file] = read_counters(daemon.get("/metrics")[1])

    def count_queues(self, amqp: Amqp) -> None:
        """The daemon declares one more than it has used."""
        declared = (len(amqp.overflow_queues(queue)) for queue in (BANK, f"{BANK}.ordered"))
        self._queues_used = sum(max(count - 1, 0) for count in declared)

    def figures(self) -> dict[str, int]:
        counters = {name: sum(life[name] for life in self._counters.values()) for name in SAMPLES}
        return {QUEUES_USED: self._queues_used, **counters}


def read_counters(metrics: str) -> Counter[str]:
    counters: Counter[str] = Counter()
    for name, sample in SAMPLES.items():
        for value in re.findall(rf"^leasehold_{sample}.* (\S+)$", metrics, re.MULTILINE):
            counters[name] += int(float(value))
    return counters


def has_set_aside(figures: Counter[str]) -> bool:
    """The counters alone would not show it, as they also count jobs that go elsewhere."""
    return figures[QUEUES_USED] > 0 and figures[COPIES] + figures[MOVES] > 0
