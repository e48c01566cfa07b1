"""The test's side of scripted_handler.py, which lists what a payload can ask for."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig.waiting import PATIENCE, wait_for_count

SCRIPT = Path(__file__).with_name("scripted_handler.py")


@dataclass
class Run:
    """One call of the handler. Times are `time.time()`."""

    line: str
    job: dict[str, Any]
    pid: int
    daemon_pid: int
    started: float
    finished: float | None = None

    @property
    def payload(self) -> Any:
        return self.job["payload"]

    @property
    def attempt(self) -> int:
        return int(self.job["attempt"])

    @property
    def name(self) -> Any:
        """The payload's `name`, by which a test tells its jobs apart."""
        return self.payload.get("name") if isinstance(self.payload, dict) else None


class Handler:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._events = folder / "events.jsonl"
        self._events.touch()
        self._bytes_read = 0
        self._runs: list[Run] = []
        self._latest: dict[tuple[int, int], Run] = {}

    def config(self, **settings: object) -> dict[str, Any]:
        """A job's `handler`: one child that takes 64 jobs at once, unless `settings` differ."""
        command = [sys.executable, "-I", "-S", str(SCRIPT), str(self._folder)]
        return {"kind": "process", "command": command, "processes": 1, "in_flight": 64, **settings}

    def open(self, gate: str) -> None:
        (self._folder / f"{gate}.open").touch()

    def open_once(self, gate: str) -> None:
        """Lets one run pass. That run closes the gate, so that no retry can slip through."""
        (self._folder / f"{gate}.once").touch()

    def close(self, gate: str) -> None:
        (self._folder / f"{gate}.open").unlink()

    def started(self, name: object = None) -> list[Run]:
        """Every run so far, or those whose payload has this `name`, in the order of starting."""
        self._read_events()
        return [run for run in self._runs if name is None or run.name == name]

    def finished(self, name: object = None) -> list[Run]:
        """The runs that got as far as a reply, of any outcome."""
        return [run for run in self.started(name) if run.finished]

    def wait_started(
        self, count: int = 1, name: object = None, timeout: float = PATIENCE
    ) -> list[Run]:
        what = f"started runs of {name or 'any job'}"
        wait_for_count(what, lambda: len(self.started(name)), count, timeout, or_more=True)
        return self.started(name)

    def wait_finished(
        self, count: int = 1, name: object = None, timeout: float = PATIENCE
    ) -> list[Run]:
        what = f"finished runs of {name or 'any job'}"
        wait_for_count(what, lambda: len(self.finished(name)), count, timeout, or_more=True)
        return self.finished(name)

    def most_at_once(self, job: str | None = None) -> int:
        """The greatest overlap among finished runs, of every job or of the named one."""
        runs = [run for run in self.finished() if job in (None, run.job["job"])]
        steps = [(run.started, 1) for run in runs] + [(run.finished or 0, -1) for run in runs]
        most = running = 0
        for _, step in sorted(steps):
            running += step
            most = max(most, running)
        return most

    def _read_events(self) -> None:
        with self._events.open("rb") as events:
            events.seek(self._bytes_read)
            *whole_lines, _ = events.read().split(b"\n")
        for line in whole_lines:
            self._bytes_read += len(line) + 1
            event = json.loads(line)
            call = (event["pid"], event["seq"])
            if event["event"] == "start":
                job = json.loads(event["line"])
                run = Run(event["line"], job, event["pid"], event["daemon"], event["time"])
                self._latest[call] = run
                self._runs.append(run)
            else:
                self._latest[call].finished = event["time"]
