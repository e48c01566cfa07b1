"""Calls Celery's tracer, and turns how the task has ended into the job's reply."""

from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, Retry
from celery.worker.request import Request

from leasehold._job import Job, claim_of, done, reply_to_outcome
from leasehold._outcomes import RunAgain, failure
from leasehold._outputs import Reply
from leasehold.celery._committed_results import IGNORED, stored_form


class Trace(NamedTuple):
    """The fields of the tracer's own answer, under the names that Celery gives them."""

    # This is billiard's `ExceptionInfo` if the task has raised.
    retval: Any
    # This is set if the task has raised.
    info: object
    runtime: float | None
    # This is the result as text, for events.
    retstr: str | None


# As a trace's `info`, this says that the tracer itself has raised, and so has stored nothing.
_NOT_STORED = object()


def trace(task: Any, request: dict[str, Any]) -> Trace:
    """`request` is the `request_dict` of Celery's request."""
    try:
        traced: Trace = task.__trace__(request["id"], request["args"], request["kwargs"], request)
    except Exception:
        # The tracer leaves to the pool what a hook raises, such as `on_success` or `on_failure`.
        return Trace(ExceptionInfo(), _NOT_STORED, None, None)
    return traced


def is_stored(traced: Trace) -> bool:
    return traced.info is not _NOT_STORED


def reply_to_success(job: Job, request: Any, traced: Trace) -> Reply:
    # Celery's worker does not call this method of a task's own kind of request either.
    Request.on_success(request, (False, traced.retstr, traced.runtime))
    # A task that has committed by itself has stored no return value in its database.
    return done(job, stored_form(job, request, traced.retval) if claim_of(job) else None)


def reply_to_failure(job: Job, request: Any, traced: Trace) -> Reply:
    raised, claim = traced.retval, claim_of(job)
    request.on_failure(raised, return_ok=is_stored(traced))
    error, no_result = raised.exception, IGNORED if claim else None
    match error.exc if isinstance(error, ExceptionWithTraceback) else error:
        case RunAgain() as outcome:
            return reply_to_outcome(job, outcome)
        case Ignore() | Retry() if claim and not claim.calls:
            why = "it was ignored, replaced or retried as another call, and committed nothing"
            return failure("reject", f"{raised.traceback}The task has a database, but {why}")
        case Ignore():
            return done(job, no_result)
        case Retry():
            # Celery has sent the next try as a new message. This one failed, and commits nothing.
            return {"outcome": "done", "result": no_result}
        case Reject(requeue=requeue) if requeue:
            return {"outcome": "defer", "after": 0}
    return failure("reject", raised.traceback)


def reply_to_revoke(job: Job) -> Reply:
    # A job with a database cannot be done without a commit.
    why = "the task expired or was revoked before it ran"
    return failure("reject", why) if claim_of(job) else done(job)
