"""Brings an ending that the daemon has decided to the result backend, the chord and the links."""

import signal
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskError, TaskRevokedError, TimeLimitExceeded, WorkerLostError
from kombu.exceptions import OperationalError

from leasehold._job import Job, document_of
from leasehold._outcomes import failure
from leasehold._outputs import Reply
from leasehold.celery import _committed_results
from leasehold.celery._committed_results import has_own_id, is_of_another_task
from leasehold.celery._events import TaskEvents
from leasehold.celery._limits import time_limits_of
from leasehold.celery._requests import UNREADABLE, Requests
from leasehold.celery._runs import Run, tracing
from leasehold.celery._traces import is_stored, reply_to_success, trace

_DEATHS_OF_A_PROCESS = ("exhausted", "crashed")


class Endings:
    def __init__(
        self,
        worker: Any,
        requests: Requests,
        events: TaskEvents,
        take_terminating_signal: Callable[[str], int | None],
    ) -> None:
        self._worker, self._requests, self._events = worker, requests, events
        self._take_terminating_signal = take_terminating_signal

    def report(self, job: Job) -> Reply:
        if (request := self._request_of(job)) is not None:
            try:
                self._report(job, request, document_of(job)["ended"])
            except Exception:
                # The error may be that of an error link or a hook, which must not hold the job.
                if outage := _find_outage(request):
                    return failure("unavailable", repr(outage))
                raise
        return {"outcome": "done"}

    def _request_of(self, job: Job) -> Any:
        """Returns None for a message that is no task of this app, as nothing waits for that."""
        requests = self._requests
        for read in (requests.message, requests.message_without_body):
            try:
                return requests.request(read(job), self._events)
            except UNREADABLE:
                continue
        return None

    def _report(self, job: Job, request: Any, ended: dict[str, Any]) -> None:
        stored_end = _stored_end(request)
        if stored_end.get("status") == states.SUCCESS:
            _tell_chord_again(request, stored_end["result"])
            return
        match ended:
            case {"as": "dead", "reason": "uncommitted"} if (
                stored_end.get("status") == states.FAILURE
            ):
                # The task has failed with an error that says more, and its links know of that.
                pass
            case {"as": "committed", "result": stored} if is_of_another_task(request, stored):
                _revoke_and_call_links(request, "duplicate")
            case {"as": "committed", "result": stored}:
                self._finish(job, request, stored)
            case {"as": "dead", "reason": "timed_out"}:
                limit, _ = time_limits_of(request, self._worker)
                request.on_failure(_info_of(TimeLimitExceeded(limit)))
                # The links and the chord have just been told, and this call would tell them again.
                request._context.update(errbacks=None, chord=None)
                request.on_timeout(False, limit)
            case {"as": "dead", "reason": "expired"}:
                _revoke_and_call_links(request, "expired")
            case {"as": "dead", "reason": reason, "error": error}:
                request.on_failure(_info_of(_error_of_death(request.task, reason, error)))
            case {"as": "cancelled", "revoked": True, "was_running": was_running}:
                number = self._take_terminating_signal(request.id)
                number = number or (signal.SIGTERM.value if was_running else None)
                reason = "terminated" if number else "revoked"
                request._announce_revoked(reason, bool(number), number, False)
            case {"as": "duplicate"} if has_own_id(job, request):
                # The message that has done the job had this task id too, and so the same result.
                pass
            case {"as": reason}:
                _revoke_and_call_links(request, reason, ended.get("was_running", False))

    def _finish(self, job: Job, request: Any, stored: Any) -> None:
        """Has Celery do all that follows a task's return, with the result that was committed."""
        if stored == _committed_results.IGNORED:
            return
        task, worker = request.task, self._worker
        run = Run(job, request, stand_in=lambda: _committed_results.read(task, stored))
        with tracing(run, worker.hostname):
            traced = trace(task, request.request_dict)
        if not traced.info:
            reply_to_success(job, request, traced)
        elif isinstance(error := getattr(traced.info, "retval", None), OperationalError):
            # What follows the task could not be sent, so it must be tried again.
            raise error
        elif not is_stored(traced):
            raise RuntimeError(traced.retval.traceback)
        else:
            request.on_failure(traced.retval, return_ok=True)


def _stored_end(request: Any) -> dict[str, Any]:
    backend = request.task.backend
    # Only the caller can read a result that is sent to it as a message.
    can_be_read = backend.persistent and not isinstance(backend, DisabledBackend)
    return dict(backend.get_task_meta(request.id, cache=False)) if can_be_read else {}


def _tell_chord_again(request: Any, result: object) -> None:
    """Celery stores a result before it tells the chord, and a process can die between the two."""
    backend = request.task.backend
    # Only Redis keeps a chord's parts as a set. Another backend would count this one twice.
    if request.chord and getattr(backend, "_chord_zset", False):
        backend.on_chord_part_return(request._context, states.SUCCESS, result)


def _find_outage(request: Any) -> Exception | None:
    """The error of the result backend or the broker, if one of them does not answer."""
    try:
        _stored_end(request)
        with request.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception as error:
        return error
    return None


def _error_of_death(task: Any, reason: str, error: str) -> Exception:
    # For such a task Celery would requeue the message at a `WorkerLostError`, and store nothing.
    would_requeue = task.acks_late and task.reject_on_worker_lost
    if reason in _DEATHS_OF_A_PROCESS and not would_requeue:
        return WorkerLostError(error)  # type: ignore[no-any-return]
    return TaskError(f"{reason}: {error}")  # type: ignore[no-any-return]


def _info_of(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()


def _revoke_and_call_links(request: Any, reason: str, was_running: bool = False) -> None:
    """Nobody has asked Celery for this end, so the chain and the error links must hear of it."""
    task, context = request.task, request._context
    task.backend.mark_as_failure(
        request.id,
        TaskRevokedError(reason),
        request=context,
        store_result=request.store_errors,
        state=states.REVOKED,
    )
    number = signal.SIGTERM.value if was_running else None
    how = {"terminated": was_running, "signum": number, "expired": reason == "expired"}
    request.send_event("task-revoked", **how)
    signals.task_revoked.send(task, request=context, **how)
