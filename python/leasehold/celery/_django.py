"""Where a Celery task's Django transaction begins and ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from leasehold._django import task_transaction, was_overtaken
from leasehold._job import Job


@contextmanager
def body_in_transaction(task: Any, job: Job, retry_waits: list[float]) -> Iterator[None]:
    """Wraps the task's own function, so that the commit precedes its result and its chain."""
    # `autoretry_for` keeps the function here, and should see an error of the commit too.
    attribute = "_orig_run" if hasattr(task, "_orig_run") else "run"
    body = getattr(task, attribute)
    has_begun = False

    @wraps(body)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_begun
        # The task may call itself as a plain function.
        if has_begun:
            return body(*args, **kwargs)
        has_begun = True
        has_returned = False
        try:
            with task_transaction(job, body, commits_on=(Ignore,)):
                result = body(*args, **kwargs)
                # After `retry(throw=False)`, a commit would end the job and so lose its retry.
                if retry_waits:
                    raise Retry(when=retry_waits[0])
                has_returned = True
        except Exception as error:
            # The job runs again, so its caller and its error links must not hear of a failure.
            if has_returned and was_overtaken(job, error):
                raise Reject(error, requeue=True) from error
            raise
        return result

    with (
        _replaced(task, attribute, run),
        _replaced(task, "on_replace", partial(_on_replace, task, job, task.on_replace)),
    ):
        yield


def _on_replace(task: Any, job: Job, on_replace: Callable[[Any], Any], signature: Any) -> Any:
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
    return on_replace(signature)


@contextmanager
def _replaced(task: Any, attribute: str, value: object) -> Iterator[None]:
    # An attribute that comes from the task's class must come from there again afterwards.
    own = vars(task).get(attribute)
    setattr(task, attribute, value)
    try:
        yield
    finally:
        if own is None:
            delattr(task, attribute)
        else:
            setattr(task, attribute, own)
