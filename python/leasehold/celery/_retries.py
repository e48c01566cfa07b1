"""`self.retry` for a job that is deferred in place of the message that Celery would send."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_make_aware

from leasehold._job import Job, claim_of

_ONLY_WHEN = {"countdown", "eta", "retries"}

logger = logging.getLogger("leasehold")


@contextmanager
def retries_kept_back(task: Any, as_sent: Any, job: Job) -> Iterator[list[float]]:
    """Gives a list, to which a retry of the request `as_sent` adds its wait in seconds."""
    waits: list[float] = []
    make = task.signature_from_request

    def signature_from_request(*args: Any, **options: Any) -> Any:
        if claim := claim_of(job):
            # This makes `self.retry` raise that error, so the task fails and sends nothing.
            claim.raise_earlier_error()
        signature = make(*args, **options)
        call = list(signature.args), signature.kwargs
        if options.keys() == _ONLY_WHEN and call == (list(as_sent.args), as_sent.kwargs):
            signature.apply_async = lambda: waits.append(_wait(task.app, options))
        elif job.ordered and "retries" in options:
            logger.warning(
                "%s retries as another call, which joins the back of the ordered queue", task.name
            )
        return signature

    task.signature_from_request = signature_from_request
    try:
        yield waits
    finally:
        del task.signature_from_request


def _wait(app: Any, options: dict[str, Any]) -> float:
    if options["countdown"] or not (eta := options["eta"]):
        return max(float(options["countdown"] or 0), 0)
    if isinstance(eta, str):
        eta = datetime.fromisoformat(eta)
    return max(float(maybe_make_aware(eta, app.timezone).timestamp()) - time.time(), 0)
