"""Shows what a task gives to `update_state` as its job's progress."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from celery.app.task import Task

from leasehold._job import Job, document_of, running
from leasehold._progress import as_number

# Celery gives `meta` no form. These are the keys that its manual and common libraries use.
_DONE_KEYS = ("current", "done")
_NOTE_KEYS = ("note", "status", "description", "message")


def report_updates_of_state() -> None:
    store = Task.update_state

    @wraps(store)
    def update_state(
        self: Any, task_id: str | None = None, state: Any = None, meta: Any = None, **more: Any
    ) -> Any:
        job = running.get(None)
        is_of_job = task_id in (None, self.request.id) and not self.request.is_eager
        # The monitor also calls a task's hooks, for a job that has ended.
        if job is not None and is_of_job and "ended" not in document_of(job):
            # This raises in a stopped task, which must not overwrite the state of a later run.
            _report(job, state, meta)
        return store(self, task_id, state, meta, **more)

    Task.update_state = update_state


def _report(job: Job, state: Any, meta: object) -> None:
    fields = meta if isinstance(meta, Mapping) else {"note": meta}
    numbers = (as_number(fields.get(key)) for key in _DONE_KEYS)
    texts = (fields.get(key) for key in _NOTE_KEYS)
    job.report_progress(
        done=next((number for number in numbers if number is not None), None),
        total=as_number(fields.get("total")),
        note=next((text for text in texts if isinstance(text, str) and text), state),
    )
