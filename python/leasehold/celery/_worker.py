"""Runs each job through Celery's own request and tracer."""

import logging
import os
import signal
import time
import traceback
from contextlib import ExitStack
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import signals
from celery.app.trace import LOG_RECEIVED, build_tracer, trace_task
from celery.exceptions import (
    Ignore,
    InvalidTaskError,
    NotRegistered,
    Reject,
    Retry,
    SoftTimeLimitExceeded,
)
from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import default_nodename
from celery.utils.objects import Bunch
from celery.worker.request import Request
from kombu.exceptions import ContentDisallowed, DecodeError

from leasehold import _django
from leasehold._channel import Channel, exit_now
from leasehold._declaring import declare_until_done
from leasehold._job import Job, claim_of, defers_retries, done
from leasehold._outcomes import failure
from leasehold._outputs import Reply
from leasehold.celery import _queues
from leasehold.celery._django import body_in_transaction
from leasehold.celery._limits import time_limit
from leasehold.celery._requests import Requests, UnknownTaskError
from leasehold.celery._retries import retries_kept_back
from leasehold.celery._sending import send_reliably, watch_chords

# Where Celery's worker logs that a task has arrived.
arrivals = logging.getLogger("celery.worker.strategy")


class Worker:
    """One process of what `celery worker` would be, less its consumer."""

    def __init__(self, app: Any, channel: Channel, loglevel: str) -> None:
        self._app, self._channel = app, channel
        send_reliably(app.conf)
        # This imports the tasks, sets up Django and logging, and sends the signals of a start.
        # It connects to nothing, as we never start it.
        self._worker = app.Worker(
            hostname=default_nodename(None), pool_cls="solo", concurrency=1, loglevel=loglevel
        )
        self._hostname = self._worker.hostname
        self._requests = Requests(app, self._hostname)
        self._chord_errors = watch_chords(app.backend)
        # The tasks that have no time limit, and no kind of request of their own.
        self._plain_tasks: dict[str, Any] = {}
        for name, task in app.tasks.items():
            self._add_tracer(task)
            has_limit = task.time_limit or task.soft_time_limit
            if not has_limit and symbol_by_name(task.Request) is Request:
                self._plain_tasks[name] = task

    def _add_tracer(self, task: Any) -> None:
        app = self._app
        task.__trace__ = build_tracer(task.name, task, app.loader, self._hostname, app=app)

    def run(self) -> None:
        app, worker = self._app, self._worker
        signals.celeryd_after_setup.send(sender=self._hostname, instance=worker, conf=app.conf)
        declare_until_done(partial(_queues.declare, app, _queues.work_queues(app)))
        signals.worker_ready.send(sender=worker.consumer)
        self._channel.serve(self._handle)
        signals.worker_process_shutdown.send(sender=self._hostname, pid=os.getpid(), exitcode=0)
        signals.worker_shutdown.send(sender=worker)

    def _handle(self, job: Job) -> Reply:
        self._chord_errors.clear()
        reply = self._run_task(job)
        return failure("reject", self._chord_errors[0]) if self._chord_errors else reply

    def _run_task(self, job: Job) -> Reply:
        requests, task = self._requests, self._plain_tasks.get(str(job.headers.get("task")))
        is_watched = signals.task_received.receivers or arrivals.isEnabledFor(logging.INFO)
        if task is None or is_watched or defers_retries(job):
            return self._handle_in_full(job)
        if (given := requests.plain_request_dict(job)) is None:
            return self._handle_in_full(job)
        result, failed, _, _ = _trace(task, given["id"], given["args"], given["kwargs"], given)
        return (
            _failed(job, requests.request(requests.message(job)), result) if failed else done(job)
        )

    def _handle_in_full(self, job: Job) -> Reply:
        consumer, message = self._worker.consumer, self._requests.message(job)
        try:
            request = self._requests.request(message)
        except UnknownTaskError as unknown:
            self._report_unknown(message, unknown.name, unknown.id)
            return failure("reject", unknown)
        except (ContentDisallowed, DecodeError, InvalidTaskError) as error:
            signals.task_rejected.send(sender=consumer, message=message, exc=error)
            return failure("reject", f"Celery cannot take this message: {error!r}")

        claim = claim_of(job)
        if defers_retries(job):
            given = request.request_dict
            given["retries"] = (given.get("retries") or 0) + job.deferred
        if request.expires and request.revoked():
            # A job with a database cannot be done without a commit.
            return failure("reject", "the task expired before it ran") if claim else done(job)
        # Only for a job with no `run_at`.
        if request.eta and (early := request.eta.timestamp() - time.time()) > 0:
            return {"outcome": "defer", "after": early}
        about = {
            "id": request.id,
            "name": request.name,
            "args": request.argsrepr,
            "kwargs": request.kwargsrepr,
            "eta": request.eta,
        }
        arrivals.info(LOG_RECEIVED, about, extra={"data": about})
        signals.task_received.send(sender=consumer, request=request)
        if defers_retries(job):
            return self._execute_and_defer_retry(job, request)
        return self._execute(job, request)

    def _execute_and_defer_retry(self, job: Job, request: Any) -> Reply:
        task, tracer = request.task, request.task.__trace__
        # Read afresh, as the task may change its arguments in place.
        as_sent = self._requests.request(self._requests.message(job))
        with retries_kept_back(task, as_sent, job) as waits, ExitStack() as cleanup:
            if claim_of(job) and _django.is_configured():
                cleanup.enter_context(body_in_transaction(task, job, waits))
                # A tracer keeps the function that the task had when the tracer was built.
                cleanup.callback(setattr, task, "__trace__", tracer)
                self._add_tracer(task)
            reply = self._execute(job, request)
        return {"outcome": "defer", "after": waits[0]} if waits else reply

    def _report_unknown(self, message: Any, name: str, id: str) -> None:
        error = NotRegistered(name)
        route = {key: message.properties.get(key) for key in ("correlation_id", "reply_to")}
        request = Bunch(name=name, chord=None, errbacks=None, root_id=None, **route)
        self._app.backend.mark_as_failure(id, error, request=request)
        consumer = self._worker.consumer
        signals.task_unknown.send(sender=consumer, message=message, exc=error, name=name, id=id)

    def _execute(self, job: Job, request: Any) -> Reply:
        task = request.task
        hard, soft = request.time_limits
        hard, soft = hard or task.time_limit, soft or task.soft_time_limit
        # It may have been registered since the start.
        if task.__trace__ is None:
            self._add_tracer(task)
        request.on_accepted(os.getpid(), time.monotonic())
        with (
            time_limit(hard, signal.SIGUSR2, partial(self._give_up, job, request, hard)),
            time_limit(soft, signal.SIGUSR1, partial(_interrupt, request, soft)),
        ):
            call = request.id, request.args, request.kwargs, request.request_dict
            result, failed, runtime, shown = _trace(task, *call)
        if failed:
            return _failed(job, request, result)
        request.on_success((False, shown, runtime))
        return done(job)

    def _give_up(self, job: Job, request: Any, limit: float) -> None:
        """Ends the process, while the task stands still below this signal handler."""
        try:
            where = "".join(traceback.format_stack()[:-2])
            request.on_timeout(False, limit)
            error = f"{where}TimeLimitExceeded: the task ran for its time_limit of {limit} s"
            self._channel.reply(job, failure("reject", error))
        finally:
            exit_now(1)


def _trace(task: Any, id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
    """Gives the result or the error, whether it failed, the time taken and the result as text."""
    try:
        return trace_task(task, id, args, kwargs, request)
    except Reject:
        # The tracer leaves to the pool one that a hook raises, such as `on_success`.
        return ExceptionInfo(), True, None, None


def _interrupt(request: Any, limit: float) -> None:
    request.on_timeout(True, limit)
    raise SoftTimeLimitExceeded


def _failed(job: Job, request: Any, info: Any) -> Reply:
    """For a task that raised. `info` is billiard's `ExceptionInfo`."""
    request.on_failure(info, return_ok=True)
    error, claim = info.exception, claim_of(job)
    match error.exc if isinstance(error, ExceptionWithTraceback) else error:
        case Ignore() | Retry() if claim and not claim.calls:
            why = "it was ignored, replaced or retried as another call, and committed nothing"
            return failure("reject", f"{info.traceback}The task has a database, but {why}")
        case Ignore():
            return done(job)
        case Retry():
            # Celery has sent the next try as a new message. This one failed, and commits nothing.
            return {"outcome": "done"}
        case Reject(requeue=requeue) if requeue:
            return {"outcome": "defer", "after": 0}
    return failure("reject", info.traceback)
