"""`self.retry` for a job that is deferred in place of the message that Celery would send."""

import logging
import time
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_make_aware

from leasehold._job import Job, claim_of

_ONLY_WHEN = {"countdown", "eta", "retries"}

logger = logging.getLogger("leasehold")


def keep_retry_back(
    job: Job, as_sent: Any, signature: Any, options: dict[str, Any], waits: list[float]
) -> None:
    """If `signature` repeats the request `as_sent`, sending it only adds its wait to `waits`."""
    if claim := claim_of(job):
        # This makes `self.retry` raise that error, so the task fails and sends nothing.
        claim.raise_earlier_error()
    call = list(signature.args), signature.kwargs
    if options.keys() == _ONLY_WHEN and call == (list(as_sent.args), as_sent.kwargs):
        signature.apply_async = lambda: waits.append(_wait(as_sent.app, options))
    elif job.ordered and "retries" in options:
        logger.warning(
            "%s retries as another call, which joins the back of the ordered queue", as_sent.type
        )


def _wait(app: Any, options: dict[str, Any]) -> float:
    if options["countdown"] or not (eta := options["eta"]):
        return max(float(options["countdown"] or 0), 0)
    if isinstance(eta, str):
        eta = datetime.fromisoformat(eta)
    return max(float(maybe_make_aware(eta, app.timezone).timestamp()) - time.time(), 0)
