"""The handler's monitor, which is Celery's own worker less its consumer of tasks.

Remote control, events, bootsteps and the worker's signals therefore work as they do in Celery.
"""

import _thread
import json
import queue
import signal
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

from celery import signals
from celery.exceptions import WorkerShutdown
from celery.worker import state
from kombu.utils.compat import detect_environment

from leasehold._channel import Channel, TakeNotice
from leasehold._job import Job, document_of
from leasehold._threads import start_thread
from leasehold.celery._children import ChildrenPool
from leasehold.celery._control import Control
from leasehold.celery._endings import Endings
from leasehold.celery._event_loop import caller_in_event_loop
from leasehold.celery._events import TaskEvents, publish_events
from leasehold.celery._requests import Requests

# While the broker is down, the events of so many lines from the children are kept.
_MAX_UNSENT_LINES = 1000


class Monitor:
    """`start_job` and `tell_child` are given if this process is the handler's child too."""

    def __init__(
        self,
        worker: Any,
        channel: Channel,
        start_job: Callable[[Job], None] | None = None,
        tell_child: TakeNotice | None = None,
    ) -> None:
        self._worker, self._channel = worker, channel
        self._start_job, self._tell_child = start_job, tell_child
        requests = Requests(worker.app, worker.hostname)
        self._control = Control(worker, channel, requests)
        # Celery's dispatcher can lose an event that another thread gives it.
        self._events = TaskEvents(self._add_events, worker.hostname)
        self._endings = Endings(
            worker, requests, self._events, self._control.take_terminating_signal
        )
        self._ended_jobs: queue.Queue[Job] = queue.Queue()
        self._send_events_soon = caller_in_event_loop(worker, self._send_events)
        self._unsent_events: deque[str] = deque(maxlen=_MAX_UNSENT_LINES)
        self._has_said_shutting_down = self._is_stopping = False
        self._stop_soon = caller_in_event_loop(worker, state.maybe_shutdown)
        is_green = detect_environment() != "default"
        self._main_greenlet = import_module("greenlet").getcurrent() if is_green else None

    def run(self) -> None:
        worker = self._worker
        _consume_no_tasks(worker.app.amqp, self._control.pass_on_revokes)
        signals.worker_ready.connect(self._on_ready)
        # Celery's own handlers would restart or stop the worker, which is the daemon's to do.
        worker.install_platform_tweaks = lambda _: signal.signal(signal.SIGTERM, self._stop)
        start_thread(self._report_endings)
        if self._start_job is None:
            start_thread(self._read)
        worker.start()
        raise SystemExit(worker.exitcode)

    def _on_ready(self, **_: object) -> None:
        # Jobs may have waited in stdin since the start, and only now can the pool take them.
        if self._start_job is not None:
            start_thread(self._read)
        self._control.tell_children()
        self._channel.command("started", {"may_separate": not self._has_hooks_of_the_app()})

    def _has_hooks_of_the_app(self) -> bool:
        """Only a monitor runs these, and tasks in its process may depend on what they do there."""
        # One receiver of `worker_ready` is this monitor's own.
        return (
            len(signals.worker_ready.receivers) > 1
            or bool(signals.worker_shutting_down.receivers or signals.worker_shutdown.receivers)
            or any(self._worker.app.steps.values())
        )

    def _read(self) -> None:
        self._channel.read(self._take_job, self._take_notice)
        self._stop()

    def _take_job(self, job: Job) -> None:
        if self._start_job is None or "ended" in document_of(job):
            self._ended_jobs.put(job)
        else:
            self._start_job(job)

    def _report_endings(self) -> None:
        while True:
            job = self._ended_jobs.get()
            self._events.enabled = self._control.sends_task_events()
            self._channel.run(self._endings.report, job)
            self._events.flush()

    def _take_notice(self, name: str, value: str) -> None:
        match name:
            case "from_child":
                self._add_events(value)
            case "running" if isinstance(self._worker.pool, ChildrenPool):
                self._worker.pool.take_listing(json.loads(value))
            case "draining":
                self._say_shutting_down()
            case "from_monitor":
                self._control.take_over_note(json.loads(value))
                if self._tell_child:
                    self._tell_child(name, value)

    def _add_events(self, events: str) -> None:
        self._unsent_events.append(events)
        self._send_events_soon()

    def _send_events(self) -> None:
        if dispatcher := self._worker.consumer.event_dispatcher:
            publish_events(dispatcher, self._unsent_events)

    def _say_shutting_down(self) -> None:
        if not self._has_said_shutting_down:
            self._has_said_shutting_down = True
            sender = self._worker.hostname
            signals.worker_shutting_down.send(sender=sender, sig="SIGTERM", how="Warm", exitcode=0)

    def _stop(self, *_: object) -> None:
        """Has Celery's main loop end the worker, which an exception at any other place may not."""
        if self._is_stopping:
            return
        self._is_stopping = True
        self._say_shutting_down()
        state.should_stop = 0
        # By itself, the loop would notice that flag only after a second or two.
        if self._main_greenlet is None:
            self._stop_soon()
        else:
            _leave_control_running(self._worker.consumer)
            _thread.start_new_thread(self._main_greenlet.throw, (WorkerShutdown(0),))


def _consume_no_tasks(amqp: Any, on_connection: Callable[[], None]) -> None:
    """Celery's consumer then declares the app's queues, and leaves their messages to the daemon.

    Celery makes one for each connection, after it has asked the other workers for their revokes.
    """
    make_consumer = amqp.TaskConsumer

    def make_idle_consumer(*args: Any, **options: Any) -> Any:
        on_connection()
        consumer = make_consumer(*args, **options)
        consumer.consume = lambda *_, **__: None
        return consumer

    amqp.TaskConsumer = make_idle_consumer


def _leave_control_running(consumer: Any) -> None:
    """Celery would wait a second for the greenlet that takes commands. The exit ends that too."""
    for step in consumer.steps:
        if hasattr(step, "box") and step.is_green:
            step.stop = step.shutdown = lambda _: None
