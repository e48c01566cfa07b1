"""The figures of every repeat, and the file that keeps them between commands."""

import hashlib
import json
import statistics
from dataclasses import dataclass, field
from typing import Self

from benches.contenders import PROGRAMS
from benches.measures import Figures

SAVED = PROGRAMS.parent / "results.json"


@dataclass
class Results:
    #: By scenario, then by contender.
    runs: dict[str, dict[str, list[Figures]]] = field(default_factory=dict)

    def add(self, scenario: str, contender: str, figures: Figures) -> None:
        self.runs.setdefault(scenario, {}).setdefault(contender, []).append(figures)

    def values(self, scenario: str, contender: str, figure: str) -> list[float]:
        """Raises KeyError if it was not measured."""
        return [figures[figure] for figures in self.runs[scenario][contender]]

    def median(self, scenario: str, contender: str, figure: str) -> float:
        return statistics.median(self.values(scenario, contender, figure))

    def save(self) -> Self:
        """Gives these, with the other scenarios that were saved for the same build of leasehold."""
        build = hashlib.sha256((PROGRAMS / "bench-leasehold").read_bytes()).hexdigest()
        earlier = json.loads(SAVED.read_text()).get(build, {}) if SAVED.exists() else {}
        runs = earlier | self.runs
        SAVED.write_text(json.dumps({build: runs}, indent=1))
        return type(self)(runs)
