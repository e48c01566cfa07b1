"""Runs each job through Celery's own request and tracer."""

import json
import logging
import os
import time
import traceback
from contextlib import ExitStack
from typing import Any

from celery import signals
from celery.app.trace import LOG_RECEIVED
from celery.exceptions import Ignore, NotRegistered
from celery.utils.imports import symbol_by_name
from celery.utils.objects import Bunch
from celery.worker import state
from celery.worker.request import Request

from leasehold._async_functions import is_or_wraps_async
from leasehold._channel import Channel
from leasehold._job import Job, defers_retries, done
from leasehold._outcomes import RunAgain, failure
from leasehold._outputs import Reply
from leasehold._role import own_role
from leasehold.celery import _limits
from leasehold.celery._events import TaskEvents
from leasehold.celery._greenlets import stopping_this_greenlet
from leasehold.celery._options import GREEN_POOLS
from leasehold.celery._progress import report_updates_of_state
from leasehold.celery._requests import UNREADABLE, Requests, UnknownTaskError
from leasehold.celery._runs import Run, build_tracer, tracing
from leasehold.celery._sending import take_chord_error, watch_chords
from leasehold.celery._stamps import add_revoked_stamps
from leasehold.celery._traces import reply_to_failure, reply_to_revoke, reply_to_success, trace

# Where Celery's worker logs that a task has arrived.
arrivals = logging.getLogger("celery.worker.strategy")


class Runner:
    """`shared_pool` is the name of Celery's pool, if this process runs many tasks at once."""

    def __init__(self, worker: Any, channel: Channel, shared_pool: str | None) -> None:
        self._worker, self._channel, self._shared_pool = worker, channel, shared_pool
        self._app, self._hostname = worker.app, worker.hostname
        self._requests = Requests(self._app, self._hostname)
        has_waiting_tasks = own_role().in_flight > 1 and not shared_pool
        self._events = TaskEvents(
            self._tell_monitor, self._hostname, has_waiting_tasks=has_waiting_tasks
        )
        watch_chords(self._app.backend)
        report_updates_of_state()
        RunAgain.inherit_from(Ignore)
        if shared_pool:
            channel.ask_for_notices(stop=True)
        else:
            _limits.raise_in_task_on_signals()
        for task in self._app.tasks.values():
            build_tracer(task, self._hostname)
        self._async_tasks = {
            name for name, task in self._app.tasks.items() if is_or_wraps_async(task.run)
        }
        self._plain_tasks = self._find_plain_tasks()

    def _find_plain_tasks(self) -> dict[str, Any]:
        """The tasks that can run without an instance of Celery's `Request`."""
        if self._shared_pool or self._worker.time_limit or self._worker.soft_time_limit:
            return {}
        return {
            name: task
            for name, task in self._app.tasks.items()
            if not (task.time_limit or task.soft_time_limit or name in self._async_tasks)
            and symbol_by_name(task.Request) is Request
        }

    def follow_monitor(self, notice: str, text: str) -> None:
        """Takes over what remote control has changed in the monitor."""
        if notice != "from_monitor":
            return
        note = json.loads(text)
        self._events.enabled = note["sends_events"]
        add_revoked_stamps(note["revoked_stamps"])
        for name, limits in note["time_limits"].items():
            if (task := self._app.tasks.get(name)) is not None:
                task.time_limit, task.soft_time_limit = limits
        self._plain_tasks = {} if state.revoked_stamps else self._find_plain_tasks()

    def _tell_monitor(self, events: str) -> None:
        self._channel.send(f'{{"to_monitor":{events}}}\n')

    def close(self) -> None:
        self._events.flush()

    def handle(self, job: Job) -> Reply:
        task = self._plain_tasks.get(str(job.headers.get("task")))
        is_watched = signals.task_received.receivers or arrivals.isEnabledFor(logging.INFO)
        is_plain = task is not None and not is_watched and not defers_retries(job)
        if is_plain and (given := self._requests.plain_request_dict(job)) is not None:
            reply = self._run_plainly(job, task, given)
        else:
            reply = self._run_with_request(job)
        if self._events.enabled:
            self._events.flush_soon()
        return failure("reject", error) if (error := take_chord_error()) else reply

    def handle_in_pool(self, job: Job) -> Reply:
        """In a shared pool, what would end a process of its own ends just the task."""
        try:
            return self.handle(job)
        except BaseException as error:
            if type(error).__name__ == "GreenletExit":
                # The monitor has revoked the task, so the daemon ends its job when it returns.
                return {"outcome": "defer", "after": 0}
            return failure("retry", traceback.format_exc())

    def _run_plainly(self, job: Job, task: Any, given: dict[str, Any]) -> Reply:
        events = self._events
        sends_events = events.enabled and task.send_events
        if sends_events:
            events.send_received(given, has_started=True)
            events.flush_before_task()
        traced = trace(task, given)
        if traced.info:
            request = self._requests.request(self._requests.message(job), events)
            return reply_to_failure(job, request, traced)
        if sends_events:
            events.send_succeeded(given["id"], traced.retstr, traced.runtime)
        return done(job)

    def _run_with_request(self, job: Job) -> Reply:
        consumer, message = self._worker.consumer, self._requests.message(job)
        try:
            request = self._requests.request(message, self._events)
        except UnknownTaskError as unknown:
            self._report_unknown(message, unknown.name, unknown.id)
            return failure("reject", unknown)
        except UNREADABLE as error:
            signals.task_rejected.send(sender=consumer, message=message, exc=error)
            return failure("reject", f"Celery cannot take this message: {error!r}")

        if defers_retries(job):
            given = request.request_dict
            given["retries"] = (given.get("retries") or 0) + job.deferred
        if (request.expires or request.id in state.revoked) and request.revoked():
            return reply_to_revoke(job)
        # The daemon holds a task back until its `eta`, unless the job's config has no `run_at`.
        if request.eta and (early := request.eta.timestamp() - time.time()) > 0:
            return {"outcome": "defer", "after": early}
        self._announce_arrival(request)
        try:
            # Celery looks at a task's stamps only once it has announced the task.
            return reply_to_revoke(job) if request.revoked() else self._execute(job, request)
        except _limits.GreenletTimedOutError as error:
            request.on_timeout(False, *error.args)
            return failure("reject", traceback.format_exc())
        finally:
            state.task_ready(request)

    def _announce_arrival(self, request: Any) -> None:
        about = {
            "id": request.id,
            "name": request.name,
            "args": request.argsrepr,
            "kwargs": request.kwargsrepr,
            "eta": request.eta,
        }
        arrivals.info(LOG_RECEIVED, about, extra={"data": about})
        signals.task_received.send(sender=self._worker.consumer, request=request)
        if self._events.enabled and request.task.send_events:
            self._events.send_received(request.request_dict)
        state.task_reserved(request)

    def _report_unknown(self, message: Any, name: str, id: str) -> None:
        error = NotRegistered(name)
        route = {key: message.properties.get(key) for key in ("correlation_id", "reply_to")}
        request = Bunch(name=name, chord=None, errbacks=None, root_id=None, **route)
        self._app.backend.mark_as_failure(id, error, request=request)
        if self._events.enabled:
            self._events.send("task-failed", uuid=id, exception=repr(error))
        consumer = self._worker.consumer
        signals.task_unknown.send(sender=consumer, message=message, exc=error, name=name, id=id)

    def _execute(self, job: Job, request: Any) -> Reply:
        task, run = request.task, None
        # It may have been registered since the start.
        if task.__trace__ is None:
            build_tracer(task, self._hostname)
        # A pool of greenlets knows each by a number, with which `revoke` can stop it.
        request.on_accepted(getattr(self._worker.pool, "getpid", os.getpid)(), time.monotonic())
        self._events.flush_before_task()
        with ExitStack() as around:
            if defers_retries(job):
                run = Run(job, self._requests.request(self._requests.message(job)))
            elif self._shared_pool or task.name in self._async_tasks:
                run = Run(job, request)
            if run:
                around.enter_context(tracing(run, self._hostname))
            if not self._shared_pool:
                limits = _limits.limits_of_process(self._channel, job, request, self._worker)
                around.enter_context(limits)
            elif self._shared_pool == "gevent":
                around.enter_context(_limits.limits_of_greenlet(request, self._worker))
            if self._shared_pool in GREEN_POOLS:
                around.enter_context(stopping_this_greenlet(job, self._shared_pool))
            traced = trace(task, request.request_dict)
        reply = (reply_to_failure if traced.info else reply_to_success)(job, request, traced)
        if run and run.retry_waits:
            return {"outcome": "defer", "after": run.retry_waits[0]}
        return reply
