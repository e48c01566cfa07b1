"""Wraps a task's own function, for the runs in which leasehold has something to do around it.

Several threads may run one task at once. So a task is wrapped once and for good, and the wrappers
find the run that they belong to in a context variable.
"""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from celery.app import trace
from celery.exceptions import Ignore, Reject, Retry

from leasehold import _django
from leasehold._async_functions import is_or_wraps_async
from leasehold._job import Job, claim_of, defers_retries, must_end_as_stopped
from leasehold._outcomes import RunAgain
from leasehold._stops import Stopped
from leasehold.celery import _committed_results
from leasehold.celery._retries import keep_retry_back

logger = logging.getLogger("leasehold")


@dataclass
class Run:
    job: Job
    # Celery's request. For a job that defers its retries this is a copy as it was sent, because the
    # task may change the arguments of its own in place.
    as_sent: Any
    # This is called in place of the task's function, which an earlier run has committed.
    stand_in: Callable[[], object] | None = None
    # A retry that defers the job adds its wait in seconds here.
    retry_waits: list[float] = field(default_factory=list)
    has_begun: bool = False


_current_run: ContextVar[Run | None] = ContextVar("leasehold run", default=None)
_wrapping = threading.Lock()
_wrapped_tasks: set[str] = set()


def build_tracer(task: Any, hostname: str) -> None:
    # Sentry and others replace this function, so it is looked up anew each time.
    task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)


@contextmanager
def tracing(run: Run, hostname: str) -> Iterator[None]:
    """Surrounds the call of the task's tracer."""
    task = run.as_sent.task
    with _wrapping:
        if task.name not in _wrapped_tasks:
            _wrap(task)
            # A tracer keeps the function that the task had when the tracer was built.
            build_tracer(task, hostname)
            _wrapped_tasks.add(task.name)
    token = _current_run.set(run)
    try:
        yield
    finally:
        _current_run.reset(token)


def _run_of(task: Any) -> Run | None:
    """A task may also call another as a plain function, or eagerly."""
    run = _current_run.get()
    return run if run is not None and run.as_sent.task.name == task.name else None


def _wrap(task: Any) -> None:
    # `autoretry_for` keeps the function here, and should see an error of the commit too.
    attribute = "_orig_run" if hasattr(task, "_orig_run") else "run"
    function, make_signature = getattr(task, attribute), task.signature_from_request
    on_replace = task.on_replace

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if (run := _run_of(task)) is None or run.has_begun:
            return function(*args, **kwargs)
        run.has_begun = True
        if run.stand_in is not None:
            return run.stand_in()
        call = partial(_call_to_its_end, run.job, partial(function, *args, **kwargs))
        return _call_to_its_commit(run, task, function, call)

    def signature_from_request(*args: Any, **options: Any) -> Any:
        signature = make_signature(*args, **options)
        if (run := _run_of(task)) is not None and defers_retries(run.job):
            keep_retry_back(run.job, run.as_sent, signature, options, run.retry_waits)
        return signature

    def check_replacement(signature: Any) -> Any:
        if (run := _run_of(task)) is not None and claim_of(run.job):
            _refuse_own_duplicate(task, run.job, signature)
        return on_replace(signature)

    setattr(task, attribute, call_function)
    task.signature_from_request, task.on_replace = signature_from_request, check_replacement


def _call_to_its_end(job: Job, call: Callable[[], Any]) -> Any:
    """Celery's tracer stores nothing and sends nothing for a task that ends with `Stopped`."""
    try:
        result = call()
        if inspect.iscoroutine(result):
            # This imports asyncio, for which a process with no coroutine should not pay.
            from leasehold._shared_loop import await_on_shared_loop

            result = await_on_shared_loop(result)
    except Exception as error:
        # With these two, the task has already passed its work on.
        if must_end_as_stopped(job) and not isinstance(error, Ignore | Retry):
            raise Stopped(job.stop_reason) from error
        raise
    if must_end_as_stopped(job):
        raise Stopped(job.stop_reason)
    return result


def _call_to_its_commit(run: Run, task: Any, function: Any, call: Callable[[], Any]) -> Any:
    """A task that is known to have committed succeeds, whatever is raised after that."""
    claim = claim_of(run.job)
    try:
        if claim and _django.is_configured() and not is_or_wraps_async(task.run):
            return _call_in_transaction(run, function, call)
        return call()
    except Exception as error:
        # Such a task has passed its work on to another message.
        is_ignored = isinstance(error, Ignore) and not isinstance(error, RunAgain)
        goes_on = is_ignored or (isinstance(error, Retry) and not run.retry_waits)
        if claim is None or not claim.has_committed or goes_on:
            raise
        logger.exception("%s has committed, so it succeeds despite this error", task.name)
        run.retry_waits.clear()
        return _committed_results.read(task, claim.result)


def _call_in_transaction(run: Run, function: Any, call: Callable[[], Any]) -> Any:
    """The commit precedes the task's result and its chain."""
    has_returned = False
    try:
        with _django.task_transaction(run.job, function, commits_on=(Ignore,)) as outcome:
            outcome.result = _committed_results.IGNORED
            result = call()
            # After `retry(throw=False)`, a commit would end the job and so lose its retry.
            if run.retry_waits:
                raise Retry(when=run.retry_waits[0])
            outcome.result, has_returned = (
                _committed_results.stored_form(run.job, run.as_sent, result),
                True,
            )
    except Exception as error:
        # The job runs again, so its caller and its error links must not hear of a failure.
        if has_returned and _django.was_overtaken(run.job, error):
            raise Reject(error, requeue=True) from error
        raise
    return result


def _refuse_own_duplicate(task: Any, job: Job, signature: Any) -> None:
    """Refuses a replacement that would be dropped as a duplicate once this task has committed."""
    # The last task of the replacement inherits this one's id.
    last = signature
    while last.subtask_type in ("chain", "chord"):
        last = last.tasks[-1] if last.subtask_type == "chain" else last.body
    if last.task == task.name and job.id == task.request.id:
        raise RuntimeError(
            f"the task replaces itself, so its job {job.name} needs "
            """id = "${headers.id}:${headers.replaced_task_nesting ?? '0'}\""""
        )
