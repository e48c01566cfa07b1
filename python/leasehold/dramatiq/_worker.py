"""Runs each job through Dramatiq's own worker thread, and so through the broker's middleware."""

import traceback
from collections import defaultdict
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.common import current_millis, q_name
from dramatiq.errors import ActorNotFound, DecodeError
from dramatiq.worker import WorkerThread

from leasehold import _django
from leasehold._channel import Channel, in_threads
from leasehold._declaring import declare_until_done
from leasehold._job import Job, claim_of, current, defers_retries, done
from leasehold._outcomes import failure
from leasehold._outputs import Reply
from leasehold.dramatiq._django import BrokerWithTransactions
from leasehold.dramatiq._sending import Delivery, current_delivery, watch_middleware, watch_sending


class Worker:
    """One process of what `dramatiq` would be, less its consumers."""

    def __init__(self, broker: RabbitmqBroker, channel: Channel) -> None:
        self._broker, self._channel = broker, channel
        watch_sending(broker)

    def run(self, threads: int) -> None:
        broker = self._broker
        declare_until_done(self._declare)
        # Middleware is told of a worker. This one is never started, so it consumes nothing.
        worker = dramatiq.Worker(broker, worker_threads=threads)
        broker.emit_before("worker_boot", worker)
        broker.emit_after("worker_boot", worker)
        watch_middleware(broker)
        in_threads(threads, lambda: _Thread(broker).serve(self._channel))
        worker.stop()
        broker.close()

    def _declare(self) -> None:
        for queue in self._broker.get_declared_queues():
            self._broker.declare_queue(queue, ensure=True)
        # Nothing would answer its heartbeats.
        del self._broker.connection


class _Thread:
    """Stands in for the consumers and the work queue of one of Dramatiq's worker threads."""

    def __init__(self, broker: RabbitmqBroker) -> None:
        self._broker = broker
        self._reply: Reply = {}
        us: Any = self
        seen: Any = BrokerWithTransactions(broker) if _django.is_configured() else broker
        self._thread = WorkerThread(
            broker=seen, consumers=defaultdict(lambda: us), work_queue=us, worker_timeout=0
        )

    def serve(self, channel: Channel) -> None:
        self._broker.emit_after("worker_thread_boot", self._thread)
        channel.serve(self._handle)
        self._broker.emit_before("worker_thread_shutdown", self._thread)

    def _handle(self, job: Job) -> Reply:
        try:
            message = dramatiq.Message.decode(job.body)
        except DecodeError as error:
            return failure("reject", f"Dramatiq cannot take this message: {error.error!r}")
        if message.options.get("eta") is not None:
            return self._forward(message)
        if defers_retries(job) and job.deferred:
            message.options["retries"] = message.options.get("retries", 0) + job.deferred
        delivery = Delivery(message, defers_retries(job))
        token = current_delivery.set(delivery)
        try:
            self._process(delivery)
        finally:
            current_delivery.reset(token)
        return self._reply

    def _process(self, delivery: Delivery) -> None:
        try:
            self._broker.get_actor(delivery.actor_name)
        except ActorNotFound as error:
            delivery.fail()
            delivery.stuff_exception(error)
            self.post_process_message(delivery)
        else:
            self._thread.process_message(delivery)

    def _forward(self, message: dramatiq.Message[Any]) -> Reply:
        """Moves a delayed message to its work queue, where its own job locks its keys."""
        eta = message.options["eta"]
        if isinstance(eta, int | float) and (early := eta - current_millis()) > 0:
            self._broker.emit_before("delay_message", dramatiq.MessageProxy(message))
            return {"outcome": "defer", "after": early / 1000}
        due = message.copy(queue_name=q_name(message.queue_name))
        del due.options["eta"]
        self._broker.enqueue(due)
        return {"outcome": "done"}

    def post_process_message(self, delivery: Delivery) -> None:
        job = current()
        claim = claim_of(job)
        has_error = delivery._exception or delivery.send_error
        is_rejected = has_error and _reply_to(job, delivery)["outcome"] == "reject"
        if is_rejected or (claim and claim.error):
            delivery.fail()
        event = "nack" if delivery.failed else "ack"
        self._broker.emit_before(event, delivery)
        self._broker.emit_after(event, delivery)
        # Those hooks may have tried to send a message too.
        self._reply = _reply_to(job, delivery)

    def task_done(self) -> None:
        """There is no work queue to tell."""


def _reply_to(job: Job, delivery: Delivery) -> Reply:
    error, send_error = delivery._exception, delivery.send_error
    if not (error or send_error or delivery.failed):
        return done(job) if delivery.retry_after is None else _deferral(delivery)
    told = "".join(traceback.format_exception(error)) if error else ""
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
