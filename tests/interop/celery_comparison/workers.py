"""The two workers, behind one interface, so that a probe cannot tell which it has."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from celery import Celery, states
from celery.app.control import Control

from celery_comparison.app import notes
from celery_comparison.record import Record
from rig import wait_for
from rig.waiting import PATIENCE

APP = "celery_comparison.app.main"


def install_app(project, settings):
    """Points the app at the project's servers and names, and returns all of its settings."""
    rig = project.rig
    settings = {
        "broker_url": rig.amqp.url,
        "result_backend": rig.redis_url,
        "result_backend_transport_options": {"global_keyprefix": f"{{{rig.namespace}}}:"},
        "task_default_queue": rig.queue,
        "control_exchange": f"{rig.namespace}-control",
        "event_exchange": f"{rig.namespace}-events",
        **settings,
    }
    (rig.folder / "settings.pickle").write_bytes(pickle.dumps(settings))
    project.env["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parents[1]}"
    return settings


class Worker:
    """A worker as its user has it: through a client, its log and what the app notes down.

    A method that waits raises `TimeoutError` at `deadline`.
    """

    def __init__(self, project, settings):
        self.project, self.rig, self.queue = project, project.rig, project.rig.queue
        self.app = Celery(set_as_current=False)
        self.app.conf.update(install_app(project, settings))
        self.app.finalize()
        self.deadline = time.monotonic() + PATIENCE
        self._controls = []
        # Many probes send at once, and Celery's client has only a few connections.
        self._sending = threading.Lock()
        self.rig.cleanup.callback(self._delete_exchanges)
        self.rig.cleanup.callback(self.app.close)

    def wait(self, condition):
        return wait_for("the worker", condition, self.deadline - time.monotonic(), every=0.1)

    def task(self, name, *args, **kwargs):
        return self.app.signature(name, args, kwargs)

    def send(self, name, *args, **options):
        """Returns the task's id."""
        with self._sending:
            return self.app.send_task(name, args, **options).id

    def apply(self, signature):
        with self._sending:
            signature.apply_async()

    def publish(self, body, **properties):
        with self._sending, self.app.producer_or_acquire() as producer:
            producer.publish(body, routing_key=self.queue, **properties)

    def stored(self, task_id):
        return self.app.backend.get_task_meta(task_id, cache=False)

    def result(self, task_id):
        self.wait(lambda: self.stored(task_id)["status"] in states.READY_STATES)
        result = self.stored(task_id)["result"]
        return type(result).__name__ if isinstance(result, BaseException) else result

    def call(self, name, *args, **options):
        return self.result(self.send(name, *args, **options))

    def command(self, name, *, reply=True, timeout=None, **arguments):
        """Sends a remote control command, and returns the reply."""
        # Threads cannot share a Control, and its reply queue is named after its address in memory.
        self._controls.append(control := Control(self.app))
        timeout = timeout or max(self.deadline - time.monotonic(), 0.1)
        with self.app.connection_for_write() as connection:
            replies = control.broadcast(
                name, arguments, connection=connection, reply=reply, limit=1, timeout=timeout
            )
        if reply and not replies:
            raise TimeoutError(name)
        return next(iter(replies[0].values())) if reply else None

    def release(self, task_id):
        """Lets the task `holds` return."""
        (self.rig.folder / task_id).touch()

    def output(self):
        return self.log_file.read_text(errors="replace")

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self._kill()
        self.record.finish()

    def _start_the_record(self):
        self.record = Record(self.app, self.rig.folder / notes.FILE, f"{self.queue}-record")

    def _kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _delete_exchanges(self):
        conf = self.app.conf
        pidbox = f"{conf.control_exchange}.pidbox"
        with self.rig.amqp.channel() as channel:
            for name in (conf.event_exchange, pidbox, f"reply.{pidbox}"):
                channel.exchange_delete(name)


class CeleryWorker(Worker):
    def start(self):
        self._start_the_record()
        self.log_file = self.rig.folder / "celery.log"
        options = f"--pool={self.app.conf.worker_pool}", "--without-mingle"
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "celery", f"--app={APP}", "worker", *options],
                cwd=self.rig.folder,
                env=os.environ | self.project.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.rig.cleanup.callback(self._kill)
        wait_for("Celery's worker to consume", self._consumes, every=0.1)

    def _consumes(self):
        assert self.process.poll() is None, f"Celery's worker exited:\n{self.output()}"
        return self.rig.amqp.consumers(self.queue)


class LeaseholdWorker(Worker):
    def start(self):
        self.project.init("--celery", APP, "--", "--without-mingle")
        self._start_the_record()
        daemon = self.project.start()
        self.process, self.log_file = daemon.process, daemon.log_file
