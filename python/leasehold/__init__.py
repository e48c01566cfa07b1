"""Handlers for the leasehold daemon, and a way to send it jobs from a PostgreSQL transaction.

`serve` runs plain functions. `python -m leasehold.celery APP` and `python -m leasehold.dramatiq
MODULE` run a framework's tasks. Inside any of them, `current()` is the job that is running.
`enqueue` and `publish` are for an application, and for a handler too.
"""

from leasehold._claim import CommitError
from leasehold._functions import serve
from leasehold._job import Child, Job, Keys, current
from leasehold._outbox import enqueue, enqueue_async, publish, publish_async
from leasehold._outcomes import CheckpointError, Defer, Reject, Retry, Unavailable
from leasehold._stops import Stopped
from leasehold._transaction import Transaction

__all__ = [
    "CheckpointError",
    "Child",
    "CommitError",
    "Defer",
    "Job",
    "Keys",
    "Reject",
    "Retry",
    "Stopped",
    "Transaction",
    "Unavailable",
    "current",
    "enqueue",
    "enqueue_async",
    "publish",
    "publish_async",
    "serve",
]
