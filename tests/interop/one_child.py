"""Runs the jobs of apps/stoppable.py under `serve`, Celery or Dramatiq, in one child."""

import json
import sys
from typing import NamedTuple

from rig import wait_for

# Where each kind of handler has the arguments of a call.
ARGUMENTS = {"serve": "payload", "celery": "payload[0]", "dramatiq": "payload.args"}


class Start(NamedTuple):
    name: str
    attempt: int
    pid: int


def find_progress(value):
    if isinstance(value, dict):
        return value.get("progress") or find_progress(list(value.values()))
    if isinstance(value, list):
        return next(filter(None, map(find_progress, value)), None)
    return None


class OneChild:
    """`kind` is such as "serve threads", "celery gevent" or "dramatiq".

    The job `work` has a long timeout, and `brief` has three seconds and one attempt. Each locks
    the name that it is given.
    """

    def __init__(self, project, kind, in_flight=210):
        self.project, self.rig = project, project.rig
        self.framework, _, variant = kind.partition(" ")
        both = {"write": f"${{{ARGUMENTS[self.framework]}[1]}}"}
        jobs = {
            "work": both | {"retry": {"attempts": 2, "delay": "10ms"}},
            "brief": both | {"timeout": "3s", "retry": {"attempts": 1}},
        }
        self._changes = {"redis": {"url": self.rig.redis_url}, "jobs": jobs}
        if self.framework == "serve":
            self._write_config(variant, in_flight)
        elif self.framework == "celery":
            if variant == "async":
                variant, project.env["APP_IS_ASYNC"] = "threads", "yes"
            size = f"--concurrency={1 if variant == 'prefork' else in_flight}"
            project.init("--celery", "stoppable_tasks", "--", f"--pool={variant}", size)
        else:
            project.init("--dramatiq", "stoppable_actors")
            self._changes["handlers"] = {"dramatiq": {"processes": 1, "in_flight": in_flight}}

    def _write_config(self, variant, in_flight):
        command = [sys.executable, "stoppable_functions.py", variant]
        config = self.rig.config(
            handlers={"app": {"kind": "process", "command": command, "in_flight": in_flight}},
            defaults={"queue": self.rig.queue, "handler": "app", "id": "${properties.message_id}"},
            jobs={"work": {"type": "work"}, "brief": {"type": "brief"}},
        )
        self.rig.write_config(config).replace(self.project.file)

    def start(self, **changes):
        self.daemon = self.project.start(**self._changes | changes)
        return self.daemon

    def cli(self, *arguments, **options):
        return self.rig.cli(*arguments, config=self.project.config, **options).stdout

    def send(self, job, deed, *names):
        """Returns the id of each job."""
        lines = "\n".join(json.dumps([deed, name]) for name in names)
        return self.cli("enqueue", job, stdin=lines).split()

    def begin(self, job, deed, *names):
        """Sends jobs, and returns the first one's id once they all run."""
        ids = self.send(job, deed, *names)
        wait_for(f"{names[0]} to start", lambda: {it.name for it in self.starts()} >= set(names))
        return ids[0]

    def starts(self, *names):
        notes = (line.split() for line in self.project.notes("started"))
        starts = (Start(name, int(attempt), int(pid)) for name, attempt, pid in notes)
        return [start for start in starts if start.name in names or not names]

    def progress(self, job, id):
        """The progress that `leasehold job` shows, or None."""
        return find_progress(json.loads(self.cli("job", job, id, "--json", expect=None) or "null"))

    def dead_error(self):
        return self.rig.amqp.take(self.rig.dead_queue)[0].headers["leasehold-error"]

    def go(self):
        (self.rig.folder / "go").touch()
