"""Drives stepping_handler.py, which speaks the `process` protocol with no package."""

import json
import sys
from pathlib import Path

from rig import Rig, wait_for

HANDLER = Path(__file__).with_name("stepping_handler.py")
DONE = {"outcome": "done"}
DEFER = {"outcome": "defer", "after": 0}


class Stepper:
    def __init__(self, rig: Rig):
        self.rig = rig

    def job(self, notices=(), handler=None, **settings):
        command = [sys.executable, str(HANDLER), *notices]
        process = {"kind": "process", "command": command, "dir": str(self.rig.folder)}
        usual = {"queue": self.rig.queue, "id": "${payload.id}", "retry": {"delay": "100ms"}}
        job = usual | {"handler": process | (handler or {})} | settings
        return {key: value for key, value in job.items() if value is not None}

    def start(self, *notices, sections=None, **settings):
        jobs = {"work": self.job(notices, **settings)}
        return self.rig.start(self.rig.config(jobs=jobs, **(sections or {})))

    def received(self):
        file = self.rig.folder / "received"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def runs(self, job_id):
        return [line for line in self.received() if line.get("id") == job_id]

    def run(self, job_id, number=1):
        """Waits for the job's run with this number, and returns its document."""
        return wait_for(f"run {number} of {job_id}", lambda: self.runs(job_id)[number - 1 :])[0]

    def step(self, job_id, step, wait=True):
        """With `wait`, this returns once a child has taken the step."""
        draft = self.rig.folder / "draft"
        draft.write_text(json.dumps(step))
        file = draft.rename(self.rig.folder / f"{job_id}.steps")
        if wait:
            wait_for(f"a child to take the step of {job_id}", lambda: not file.exists())

    def saved(self):
        """All checkpoints that Redis has."""
        keys = self.rig.redis.keys(f"{{{self.rig.namespace}}}:checkpoints:*")
        values = [value for key in keys for value in self.rig.redis.hvals(key)]
        return [json.loads(value.split(" ", 2)[2])["checkpoint"] for value in values]

    def save(self, job_id, checkpoint, **fields):
        self.step(job_id, {"checkpoint": checkpoint, **fields})
        wait_for(f"{checkpoint} to be saved", lambda: checkpoint in self.saved())
