"""Runs a scenario's probes under one worker.

A probe is a function that is given a `Worker`, and returns a dict of what it saw. To see all that
a worker did, and be sure that no more is coming, it returns a function instead. That is called
for the dict once the worker has stopped.
"""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rig.waiting import PATIENCE

NO_ANSWER = {"no answer": True}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ORIGIN = re.compile(r"gen\d+@")


@dataclass
class Scenario:
    # This gives the app's settings, from the test's rig.
    settings: Callable
    # Each stage has probes by name, which run at once and share a deadline.
    stages: list[dict[str, Callable]]
    patience: float = PATIENCE

    @property
    def probes(self):
        return [name for stage in self.stages for name in stage]


def run(scenario, worker):
    """Returns what each probe saw, by its name."""
    seen = {}
    worker.start()
    try:
        for stage in scenario.stages:
            # Once a stage has run out of time the test has failed, so the rest get less.
            is_late = NO_ANSWER in seen.values()
            worker.deadline = time.monotonic() + scenario.patience / (5 if is_late else 1)
            with ThreadPoolExecutor(len(stage)) as threads:
                answers = threads.map(lambda probe: _answer(probe, worker), stage.values())
                seen.update(zip(stage, answers, strict=True))
    finally:
        worker.stop()
    seen = {name: it() if callable(it) else it for name, it in seen.items()}
    return {name: _flat(_anonymous(it, worker)) for name, it in seen.items()}


def _answer(probe, worker):
    try:
        return probe(worker)
    except TimeoutError:
        return NO_ANSWER


def _anonymous(value, worker):
    """Takes out the names and ids that are new in each run."""
    match value:
        case str():
            value = value.replace(worker.rig.namespace, "NAMESPACE")
            return ORIGIN.sub("genPID@", UUID.sub("UUID", value))
        case dict():
            return {_anonymous(key, worker): _anonymous(it, worker) for key, it in value.items()}
        case list() | tuple():
            return [_anonymous(it, worker) for it in value]
    return value


def _flat(seen, prefix=""):
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`, so that a difference can name one value."""
    flat = {}
    for key, value in seen.items():
        is_table = isinstance(value, dict) and value
        flat |= _flat(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat
