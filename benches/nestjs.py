"""One NestJS service, under Nest's own RabbitMQ transport and under leasehold."""

import json
import shutil
import subprocess
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from benches import measures
from benches.contenders import JOB, ROOT, Contender, Leasehold, Stage
from benches.probe import Probe
from benches.run import Run
from rig.amqp import Amqp

PACKAGE = ROOT / "node"
EVENTS_PER_COMMIT = 2_000
#: Nest is run with each of these, and the fastest is the one to beat. 0 is no limit, its default.
PREFETCHES = {f"nestjs-{prefetch}": prefetch for prefetch in (0, 100, 500, 2_000)}


def service(stage: Stage) -> list[str]:
    """Puts the service where it finds our package and Nest, and returns its command."""
    (stage.folder / "node_modules").mkdir(exist_ok=True)
    modules = {module.name: module for module in (PACKAGE / "node_modules").iterdir()}
    for name, module in (modules | {"leasehold": PACKAGE}).items():
        (stage.folder / "node_modules" / name).symlink_to(module)
    return ["node", str(shutil.copy(ROOT / "benches/workers/nest_service.mjs", stage.folder))]


@dataclass(frozen=True)
class Nest(Contender):
    prefetch: int = 0

    def commands(self, stage: Stage) -> list[list[str]]:
        return [[*service(stage), stage.amqp_url, stage.name, str(self.prefetch)]]


@dataclass(frozen=True)
class LeaseholdNest(Leasehold):
    # This gives the job a `process` handler, whose command `adapt` replaces.
    python: bool = True

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        handler = {"command": service(stage), "processes": 1, "in_flight": 2_000}
        config["jobs"][JOB]["handler"] |= handler


class RunOfEvents(Run):
    def publish(self, rate: int | None = None) -> Probe:
        """Publishes every job as Nest's `emit` does, with as much data as other scenarios have."""
        numbers = range(self.probe.jobs)
        with closing(Amqp(self.stage.amqp_url)) as amqp:
            for first in numbers[::EVENTS_PER_COMMIT]:
                part = numbers[first : first + EVENTS_PER_COMMIT]
                events = ({"pattern": JOB, "data": {"n": n, "pad": "x" * 180}} for n in part)
                amqp.publish_all(self.stage.name, events)
        return self.probe


def drain(run: Run) -> measures.Figures:
    return measures.drain(RunOfEvents(**vars(run)))


def versions() -> str:
    node = subprocess.check_output(["node", "--version"], text=True).strip().removeprefix("v")
    tools = json.loads((PACKAGE / "package.json").read_text())["devDependencies"]
    return f"Node {node}, NestJS {tools['@nestjs/microservices']}"
