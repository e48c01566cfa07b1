"""Which runs committed, worked out from a history alone."""

import math
from collections.abc import Iterator

from chaos.history import History, Run


class Commits:
    """
    A run is known to have committed if anybody saw an effect of it: its value, its follow-up job,
    or its answer. It survives if each key that it wrote leads back to it from the final state.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        # By key: the runs behind its final value, oldest first.
        self.lineage = {key: list(self._walk_back(key))[::-1] for key in history.state}

        witnessed: dict[str, float] = {}
        for name, time in self._sightings():
            if name is not None:
                witnessed[name] = min(time, witnessed.get(name, math.inf))
        self.unknown = sorted(witnessed.keys() - history.runs.keys())

        kept = {(key, run.name) for key, runs in self.lineage.items() for run in runs}
        # Gone as a whole, in a failover that is allowed to lose it.
        self.rolled_back: list[Run] = []
        # All the others, of which `lost` should have survived and did not.
        self.binding: list[Run] = []
        self.lost: list[Run] = []
        for run in (run for run in history.runs.values() if run.name in witnessed):
            survives = [(key, run.name) in kept for key in run.wrote]
            exposed = any(
                run.began < failover.ended and witnessed[run.name] > failover.began
                for failover in history.failovers
            )
            if exposed and not any(survives):
                self.rolled_back.append(run)
                continue
            self.binding.append(run)
            if not all(survives):
                self.lost.append(run)

    def _walk_back(self, key: str) -> Iterator[Run]:
        name = self._history.state[key]["run"]
        while run := self._history.runs.get(name or ""):
            yield run
            name = run.saw[key]["run"]

    def _sightings(self) -> Iterator[tuple[str | None, float]]:
        yield from self._history.answered.items()
        yield from ((value["run"], math.inf) for value in self._history.state.values())
        for run in self._history.runs.values():
            yield run.parent, run.began
            yield from ((value["run"], run.began) for value in run.saw.values())
