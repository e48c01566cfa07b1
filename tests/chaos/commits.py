"""Which runs committed, worked out from a history alone."""

from collections.abc import Iterator

from chaos.history import History, Run
from chaos.workload import GROUPED


class Commits:
    """
    A run is known to have committed if anybody saw an effect of it: its value, its follow-up job,
    its event or its answer. It must then survive: each key that it wrote leads back to it from the
    final state.

    In two cases a handler may be given a value that is not final yet. A grouped run may see what
    its own replica has yet to commit, and during a failover a run may see what only the old primary
    has. What such a run saw counts once it has itself committed, or gone to the dead letters.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        # By key: the runs behind its final value, oldest first.
        self.lineage = {key: list(self._walk_back(key))[::-1] for key in history.state}

        witnessed = self._witnessed()
        self.unknown = sorted(witnessed - history.runs.keys())
        self.binding = [run for run in history.runs.values() if run.name in witnessed]

        kept = {(key, run.name) for key, runs in self.lineage.items() for run in runs}
        self.lost = [
            run for run in self.binding if any((key, run.name) not in kept for key in run.wrote)
        ]

    def _walk_back(self, key: str) -> Iterator[Run]:
        name = self._history.state[key]["run"]
        while run := self._history.runs.get(name or ""):
            yield run
            name = run.saw[key]["run"]

    def _witnessed(self) -> set[str]:
        """The names of the runs that are known to have committed."""
        witnessed: set[str] = set()
        sightings = list(self._sightings())
        while sightings:
            name = sightings.pop()
            if name is None or name in witnessed:
                continue
            witnessed.add(name)
            if run := self._history.runs.get(name):
                sightings += [value["run"] for value in run.saw.values()]
        return witnessed

    def _sightings(self) -> Iterator[str | None]:
        runs = self._history.runs
        yield from self._history.answered
        yield from self._history.events
        yield from (value["run"] for value in self._history.state.values())
        for letter in self._history.dead:
            if last := runs.get(letter.error):
                yield from (value["run"] for value in last.saw.values())
        for run in runs.values():
            yield run.parent
            for value in run.saw.values():
                writer = runs.get(value["run"] or "")
                if writer is None or not self._may_be_provisional(run, writer):
                    yield value["run"]

    def _may_be_provisional(self, reader: Run, writer: Run) -> bool:
        may_share_a_group = reader.job == writer.job == GROUPED and reader.daemon == writer.daemon
        return may_share_a_group or any(
            writer.began < failover.ended and reader.began > failover.began
            for failover in self._history.failovers
        )
