"""Dramatiq's worker and leasehold, behind the same few methods."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from rig import wait_for
from rig.waiting import PATIENCE


class Dramatiq:
    module = "dramatiq"
    dead_suffix = ".XQ"

    def __init__(self, project):
        self.project = project
        self._log = project.rig.folder / "dramatiq.log"

    def start(self, modules, processes, threads=None, flags=()):
        command = [sys.executable, "-m", "dramatiq", *modules, f"--processes={processes}", *flags]
        if threads:
            command.append(f"--threads={threads}")
        # It looks for due messages sooner, and holds enough messages for some to overtake others.
        settings = {"dramatiq_worker_timeout": "100", "dramatiq_queue_prefetch": "16"}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.project.rig.folder,
                env=os.environ | self.project.env | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.project.rig.cleanup.callback(self._kill)

    def begin_to_stop(self, have_all_processes_heard):
        self.process.terminate()
        wait_for("the shutdown to begin", have_all_processes_heard)

    def output(self):
        return self._log.read_text(errors="replace")

    def _kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait(PATIENCE)


class Leasehold:
    module = "leasehold.dramatiq"
    dead_suffix = ".dead"

    def __init__(self, project):
        self.project = project

    def start(self, modules, processes, threads=None, flags=()):
        project = self.project
        # `init` takes no options of `dramatiq`, so it finds modules through Python's own variable.
        path = project.env["PYTHONPATH"]
        project.env["PYTHONPATH"] += f"{os.pathsep}elsewhere"
        command = project.init("--dramatiq", *modules)["handlers"]["dramatiq"]["command"]
        project.env["PYTHONPATH"] = path
        (project.rig.folder / "events.notes").unlink()

        handler = {"command": [*command, *flags], "processes": processes}
        if threads:
            handler["command"].append(f"--threads={threads}")
        self._daemon = project.start(handlers={"dramatiq": handler})
        self.process = self._daemon.process

    def begin_to_stop(self, _have_all_processes_heard):
        self.process.terminate()
        self._daemon.wait_metric("draining", 1)

    def output(self):
        return self._daemon.output()
