"""A delayed message waits in the broker, and then moves to its work queue.

Only there is it the job of its actor, which locks its keys.
"""

import logging
from typing import Any

import dramatiq
from dramatiq.common import current_millis, q_name

from leasehold._job import Job
from leasehold._outputs import Reply
from leasehold._timeouts import LONGEST
from leasehold.dramatiq._sending import Delivery

logger = logging.getLogger("leasehold")


def defer_or_forward(broker: dramatiq.Broker, job: Job, message: dramatiq.Message[Any]) -> Reply:
    if not isinstance(eta := message.options["eta"], int | float):
        logger.warning(
            "Invalid eta value for message %r: %r. Setting eta to current_millis().",
            message.message_id,
            eta,
        )
        eta = message.options["eta"] = current_millis()
    delivery = Delivery(message, job)
    # The job returns after each deferral, but middleware expects to hear of the delay once.
    if not job.deferred:
        broker.emit_before("delay_message", delivery)
    if (early := eta - current_millis()) > 0:
        return {"outcome": "defer", "after": min(early / 1000, LONGEST)}
    due = message.copy(queue_name=q_name(message.queue_name))
    del due.options["eta"]
    broker.enqueue(due)
    broker.emit_before("ack", delivery)
    broker.emit_after("ack", delivery)
    return {"outcome": "done"}
