"""Composed jobs, which run beside the banks on queues and keys of their own, and their promises.

An import fans out into rows, which run in batches, and then into a report that publishes an event.
A row that dies calls a hook. Edits come in bursts and are debounced. A schedule ticks.
"""

import itertools
import json
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pika
from pika.adapters.blocking_connection import BlockingChannel

from chaos.clients import stay_connected
from chaos.workload import COMPOSED, Payload
from rig import Amqp, Config

TICKS, EVENTS = "ticks", "events"
FATES = {"done": 85, "flaky": 7, "rejected": 4, "spoils": 4}
DEADLY = ("rejected", "spoils")


def add_jobs(config: Config, log: Path) -> None:
    """`log` only marks the handler's processes as this run's."""

    def job(name: str, key: str, **settings: object) -> dict[str, object]:
        retry = {"attempts": 1000, "delay": "100ms", "max_delay": "400ms"}
        common = {"queue": COMPOSED, "handler": COMPOSED, "remember": "1day", "retry": retry}
        return common | {"type": name, "write": f"{COMPOSED}:{name}:{key}"} | settings

    script = Path(__file__).with_name("composed_handler.py")
    command = [sys.executable, "-IS", str(script), str(log)]
    config["handlers"] = {COMPOSED: {"kind": "process", "command": command, "in_flight": 2}}
    config["schedules"] = {"tick": {"cron": "*/3 * * * * *", "job": "tick"}}
    debounce = {"key": "${payload.document}", "quiet": "400ms", "at_most": "1s"}
    config["jobs"] |= {
        "import": job("import", "${payload.id}"),
        "row": job("row", "${payload.import}", batch={"size": 8}, on_dead="alarm"),
        # Neither is remembered by its config, and both must still run once.
        "report": job("report", "${payload}", remember="0s", publish_to="amq.topic")
        | {"read": f"{COMPOSED}:row:${{payload}}"},
        "tick": job("tick", "all", remember="0s", queue=TICKS),
        "alarm": job("alarm", "${payload.id}"),
        "edit": job("edit", "${payload.document}", debounce=debounce),
    }


def _messages(seed: int) -> Iterator[tuple[str, Payload]]:
    rng = random.Random(seed)
    for number in itertools.count():
        name = f"import-{number}"
        fates = rng.choices(list(FATES), list(FATES.values()), k=rng.randrange(14))
        rows = [{"id": f"{name}-{n}", "import": name, "fate": it} for n, it in enumerate(fates)]
        yield "import", {"id": name, "rows": rows}
        for version in range(rng.randint(1, 6)):
            document = f"document-{number}"
            yield "edit", {"id": f"{document}-{version}", "document": document, "version": version}


@dataclass
class Composed:
    # What the broker has confirmed: each import's rows, and each document's last version.
    imports: dict[str, list[Payload]] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)
    # By import: the message ids of its events.
    events: dict[str, set[str]] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)

    def subscribe(self, amqp: Amqp) -> None:
        amqp.declare(EVENTS)
        with amqp.channel() as channel:
            channel.queue_bind(EVENTS, "amq.topic", "imported")

    def produce(self, urls: list[str], seed: int, stop: threading.Event) -> None:
        stream = _messages(seed)
        kind, payload = next(stream)

        def publish(channel: BlockingChannel) -> None:
            nonlocal kind, payload
            channel.confirm_delivery()
            while not stop.wait(0.8 if kind == "import" else 0.02):
                now = time.time_ns() // 10**6
                properties = pika.BasicProperties(
                    delivery_mode=2, type=kind, message_id=payload["id"], timestamp=now
                )
                channel.basic_publish("", COMPOSED, json.dumps(payload), properties, mandatory=True)
                if kind == "import":
                    self.imports[payload["id"]] = payload["rows"]
                else:
                    self.versions[payload["document"]] = payload["version"]
                kind, payload = next(stream)

        stay_connected(urls, stop, publish)

    def read_outcomes(self, amqp: Amqp, state: dict[str, Any]) -> None:
        self.state = state
        for event in amqp.take(EVENTS, amqp.depth(EVENTS)):
            self.events.setdefault(event.payload, set()).add(str(event.properties.message_id))

    def _list(self, job: str, key: str) -> list[Any]:
        return list(self.state.get(f"{COMPOSED}:{job}:{key}", []))

    def unfinished(self) -> Iterator[str]:
        for name, rows in self.imports.items():
            if not self._list("report", name) or name not in self.events:
                yield f"{name} has no report, or its report no event"
            for row in rows:
                if row["fate"] in DEADLY and not self._list("alarm", row["id"]):
                    yield f"{row['id']} was to die, and its hook has not run"
        for document, version in self.versions.items():
            if max(runs := self._list("edit", document), default=-1) < version:
                yield f"the last version of {document} has not run, but only {runs}"

    def violations(self) -> Iterator[str]:
        yield from self.unfinished()
        for name, rows in self.imports.items():
            yield from self._violations_of_import(name, rows)
        lists = {"the schedule": self._list("tick", "all")}
        lists |= {document: self._list("edit", document) for document in self.versions}
        for name, runs in lists.items():
            yield from (f"{name} ran {it} {n} times" for it, n in Counter(runs).items() if n > 1)
        if not lists["the schedule"]:
            yield "the schedule has never fired"

    def _violations_of_import(self, name: str, rows: list[Payload]) -> Iterator[str]:
        done = sorted(row["id"] for row in rows if row["fate"] not in DEADLY)
        if sorted(self._list("row", name)) != done:
            yield f"{name} has committed the rows {self._list('row', name)}, not {done}"
        reports = self._list("report", name)
        if len(reports) > 1 or len(self.events.get(name, ())) > 1:
            yield f"{name} has {len(reports)} reports, with the events {self.events.get(name)}"
        ids = [row["id"] for row in rows]
        endings = [(id, "done", id) if id in done else (id, "dead", None) for id in ids]
        for report in reports:
            told = [(it["id"], it["outcome"], it["result"]) for it in report["children"]]
            if told != endings or sorted(report["rows"] or []) != done:
                yield f"the report of {name} ran early, or was told wrong: {report}"

    def figures(self) -> dict[str, int]:
        return {
            "fan-ins": len(self.imports),
            "their children, run in batches": sum(map(len, self.imports.values())),
            "debounced jobs": sum(version + 1 for version in self.versions.values()),
            "of those, run": sum(len(self._list("edit", name)) for name in self.versions),
            "scheduled jobs": len(self._list("tick", "all")),
        }
