"""Which runs committed, worked out from a history alone."""

import math
from collections.abc import Iterator

from chaos.history import History, Run
from chaos.workload import GROUPED


class Commits:
    """
    A run is known to have committed if anybody saw an effect of it: its value, its follow-up job,
    or its answer. It survives if each key that it wrote leads back to it from the final state.

    A grouped run may see a value that its own replica has yet to commit, and perhaps never does. So
    what it saw there counts only once it has itself committed, or gone to the dead letters.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        # By key: the runs behind its final value, oldest first.
        self.lineage = {key: list(self._walk_back(key))[::-1] for key in history.state}

        witnessed = self._witnessed()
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

    def _witnessed(self) -> dict[str, float]:
        """The runs that are known to have committed, each with the time by which it had."""
        witnessed: dict[str, float] = {}
        sightings = list(self._sightings())
        while sightings:
            name, time = sightings.pop()
            if name is None or (name in witnessed and witnessed[name] <= time):
                continue
            witnessed[name] = time
            if run := self._history.runs.get(name):
                sightings += [(value["run"], time) for value in run.saw.values()]
        return witnessed

    def _sightings(self) -> Iterator[tuple[str | None, float]]:
        runs = self._history.runs
        yield from self._history.answered.items()
        yield from ((value["run"], math.inf) for value in self._history.state.values())
        for letter in self._history.dead:
            if last := runs.get(letter.error):
                yield from ((value["run"], math.inf) for value in last.saw.values())
        for run in runs.values():
            yield run.parent, run.began
            for value in run.saw.values():
                if not may_share_a_group(run, runs.get(value["run"] or "")):
                    yield value["run"], run.began


def may_share_a_group(run: Run, other: Run | None) -> bool:
    return other is not None and run.job == other.job == GROUPED and run.daemon == other.daemon
