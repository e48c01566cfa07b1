"""Injecting a run's faults, each track in a thread of its own."""

import itertools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from chaos.history import Span
from chaos.replica import Faults
from chaos.schedule import Clock, Fault, Track, plan

# Other faults go on for this many seconds into a long one.
OVERLAP = 6


class Tracks:
    def __init__(self, folder: Path) -> None:
        # Each fault, and when it began.
        self.injected: list[tuple[Fault, float]] = []
        # When each target was in a fault.
        self.spans: dict[str, list[Span]] = defaultdict(list)
        self._journal = folder / "faults.jsonl"
        self._tracks: list[tuple[Track, Faults]] = []

    def add(self, target: str, faults: Faults, period: float, extra: Iterable[str] = ()) -> None:
        """A kind comes once more in each round for each time that it is in `extra`."""
        self._tracks.append((Track(target, [*faults, *extra], period), faults))

    def seconds_for(self, faults: int) -> int:
        """The length of the shortest run that has so many faults."""
        return next(
            seconds
            for seconds in itertools.count(1)
            if sum(track.count(seconds) for track, _ in self._tracks) >= faults
        )

    def run(self, seed: int, seconds: float) -> None:
        clock, stop = Clock(OVERLAP), threading.Event()
        with ThreadPoolExecutor(len(self._tracks)) as pool, ExitStack() as stack:
            stack.callback(stop.set)
            tracks = [
                pool.submit(self._inject, plan(seed, track, seconds), faults, clock, stop)
                for track, faults in self._tracks
            ]
            for ended in wait(tracks, return_when=FIRST_EXCEPTION).done:
                ended.result()

    def _inject(
        self, schedule: list[Fault], faults: Faults, clock: Clock, stop: threading.Event
    ) -> None:
        """A fault that is due while the one before it lasts comes late, and is never left out."""
        for fault in schedule:
            while clock.now() < fault.at and not stop.is_set():
                stop.wait(max(fault.at - clock.now(), 0.05))
            if stop.is_set():
                return
            # The daemons' logs have the wall clock.
            entry = json.dumps(asdict(fault) | {"timestamp": datetime.now(UTC).isoformat()})
            with self._journal.open("a") as journal:
                journal.write(entry + "\n")
            began = time.monotonic()
            self.injected.append((fault, began))
            with clock.fault():
                faults[fault.kind](fault.seconds)
            self.spans[fault.target].append(Span(began, time.monotonic()))
