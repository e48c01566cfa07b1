"""The reply to the daemon, once Dramatiq is done with a job's message."""

import traceback

from leasehold._job import Job, done, reply_to_outcome
from leasehold._outcomes import RunAgain, failure
from leasehold._outputs import Reply
from leasehold._stops import Stopped
from leasehold.dramatiq._sending import Delivery


def reply_to(job: Job, delivery: Delivery) -> Reply:
    error, send_error = delivery._exception, delivery.send_error
    if not (error or send_error or delivery.failed):
        return done(job) if delivery.retry_after is None else _deferral(delivery)
    if isinstance(error, RunAgain):
        return reply_to_outcome(job, error)
    told = "".join(traceback.format_exception(error)) if error else ""
    if isinstance(error, Stopped):
        return failure("retry", told)
    if send_error:
        told += "".join(traceback.format_exception(send_error))
        told += "The actor has run, but a message that follows from it could not be sent"
        # The daemon's retry stands in for Dramatiq's. An actor that has succeeded is not repeated.
        is_retry_lost = error and not delivery.failed and not delivery.is_retry_sent
        return failure("retry" if is_retry_lost else "reject", told)
    if not delivery.failed and delivery.retry_after is not None:
        return _deferral(delivery)
    if not delivery.failed and delivery.has_sent:
        # The next try is a new message. This one commits nothing.
        return {"outcome": "done"}
    return failure("reject", told or "middleware failed it")


def _deferral(delivery: Delivery) -> Reply:
    return {"outcome": "defer", "after": delivery.retry_after}
