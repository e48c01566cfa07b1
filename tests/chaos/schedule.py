"""Which fault strikes what, and when: a function of the seed alone.

Faults come in tracks. Those of one track follow each other, and the tracks run side by side, so a
replica can be frozen while its link is cut and a server restarts.
"""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Track:
    """`kinds` are dealt like cards, so each comes once before any comes again."""

    target: str
    kinds: Sequence[str]
    # The mean number of seconds from one fault to the next.
    period: float

    def count(self, seconds: float) -> int:
        """A run that is too short for the period still gets each kind."""
        return max(round(seconds / self.period), len(self.kinds))


@dataclass(frozen=True)
class Fault:
    at: float
    target: str
    kind: str
    # How long it lasts, for the kinds that last.
    seconds: float


def plan(seed: int, track: Track, seconds: float) -> list[Fault]:
    rng = random.Random(f"{seed} {track.target}")
    count = track.count(seconds)
    deck: list[str] = []
    faults = []
    for number in range(count):
        deck = deck or rng.sample(track.kinds, len(track.kinds))
        at = (number + rng.uniform(0.1, 0.9)) * seconds / count
        # Most are around the lease. Some outlast the heartbeats and the patience for Redis.
        lasts = rng.uniform(3, 4.5) if rng.random() < 0.12 else rng.uniform(0.1, 1.5)
        faults.append(Fault(round(at, 2), track.target, deck.pop(), round(lasts, 2)))
    return faults


class Clock:
    """
    The schedule's time. It stands still while a fault takes more than `overlap` seconds, as a
    broker's boot does on a busy machine: or the other faults would be spent on idle replicas.
    """

    def __init__(self, overlap: float) -> None:
        self._overlap = overlap
        self._lock = threading.Lock()
        self._now, self._read_at = 0.0, time.monotonic()
        # For each fault under way, when it stops the clock.
        self._stops: list[float] = []

    def now(self) -> float:
        with self._lock:
            real = time.monotonic()
            self._now += max(min([real, *self._stops]) - self._read_at, 0)
            self._read_at = real
            return self._now

    @contextmanager
    def fault(self) -> Iterator[None]:
        stop = time.monotonic() + self._overlap
        self._stops.append(stop)
        yield
        self.now()
        self._stops.remove(stop)
