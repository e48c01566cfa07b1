"""Runs each job through Dramatiq's own worker thread, and so through the broker's middleware."""

import logging
from collections.abc import Callable

import dramatiq
from dramatiq.errors import ActorNotFound, DecodeError

from leasehold._channel import Channel
from leasehold._job import Job, claim_of, current
from leasehold._outcomes import failure
from leasehold._outputs import Reply
from leasehold.dramatiq._delays import defer_or_forward
from leasehold.dramatiq._replies import reply_to
from leasehold.dramatiq._sending import Delivery, current_delivery
from leasehold.dramatiq._shutdown import ShutdownNotifier
from leasehold.dramatiq._time_limits import own_timeout

logger = logging.getLogger("leasehold")


class Runner:
    """Stands in for the consumers and the work queue of one of Dramatiq's worker threads.

    It logs in Dramatiq's words, so that alerts which match those keep working.
    """

    def __init__(
        self,
        broker: dramatiq.Broker,
        channel: Channel,
        notifier: ShutdownNotifier,
        process: Callable[[Delivery], None],
    ) -> None:
        self._broker, self._channel, self._process = broker, channel, process
        self._notifier = notifier
        self._reply: Reply = {}

    def handle(self, job: Job) -> Reply:
        try:
            message = dramatiq.Message.decode(job.body)
        except DecodeError as error:
            logger.exception("Failed to decode message using encoder %r.", dramatiq.get_encoder())
            return failure("reject", f"Dramatiq cannot take this message: {error.error!r}")
        if "eta" in message.options:
            if message.options["eta"] is not None:
                return defer_or_forward(self._broker, job, message)
            del message.options["eta"]
        if self._notifier.would_interrupt(message):
            # Dramatiq's worker also hands back the messages that it has not begun.
            return {"outcome": "defer", "after": 0}
        delivery = Delivery(message, job)
        if delivery.defers_retries and job.deferred:
            message.options["retries"] = message.options.get("retries", 0) + job.deferred
        token = current_delivery.set(delivery)
        try:
            self._run(job, delivery)
        finally:
            current_delivery.reset(token)
        return self._reply

    def _run(self, job: Job, delivery: Delivery) -> None:
        message = delivery._message
        try:
            actor = self._broker.get_actor(message.actor_name)
        except ActorNotFound as error:
            logger.exception(
                "Received message for undefined actor %r. Moving it to the DLQ.", message.actor_name
            )
            delivery.fail()
            delivery.stuff_exception(error)
            self.post_process_message(delivery)
            return
        if timeout := own_timeout(message, actor):
            self._channel.set_timeout(job, timeout)
        self._process(delivery)

    def post_process_message(self, delivery: Delivery) -> None:
        job = current()
        claim = claim_of(job)
        has_error = delivery._exception or delivery.send_error
        is_rejected = has_error and reply_to(job, delivery)["outcome"] == "reject"
        if is_rejected or (claim and claim.error):
            delivery.fail()
        event = "nack" if delivery.failed else "ack"
        self._broker.emit_before(event, delivery)
        self._broker.emit_after(event, delivery)
        # Those hooks may have tried to send a message too.
        self._reply = reply_to(job, delivery)

    def task_done(self) -> None:
        """There is no work queue to tell."""
