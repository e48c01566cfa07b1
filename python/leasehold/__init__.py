"""Handlers for the leasehold daemon.

`serve` runs plain functions. `python -m leasehold.celery APP` and `python -m leasehold.dramatiq
MODULE` run a framework's tasks. Inside any of them, `current()` is the job that is running.
"""

from leasehold._claim import CommitError
from leasehold._functions import Defer, Reject, Retry, Unavailable, serve
from leasehold._job import Child, Job, Keys, current
from leasehold._transaction import Transaction

__all__ = [
    "Child",
    "CommitError",
    "Defer",
    "Job",
    "Keys",
    "Reject",
    "Retry",
    "Transaction",
    "Unavailable",
    "current",
    "serve",
]
