"""Runs each job through Dramatiq's own worker thread, and so through the broker's middleware."""

import traceback
from collections import defaultdict
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.common import current_millis, q_name
from dramatiq.errors import ActorNotFound, DecodeError
from dramatiq.worker import WorkerThread

from leasehold._channel import Channel, failure, in_threads
from leasehold._declaring import declare_until_done
from leasehold._job import Job, Reply, current, done


class _Claimed(dramatiq.MessageProxy):
    """The message of a job with a database, which is done only once it has committed.

    If its next try were a new message, the daemon would run both that and this one again. So the
    message is not sent, and the job is deferred in its place.
    """

    retry_after: float | None = None


def _keep_retries_back(broker: Any) -> None:
    send = broker.enqueue

    def enqueue(message: Any, *, delay: float | None = None, **more: Any) -> Any:
        if not isinstance(message, _Claimed):
            return send(message, delay=delay, **more)
        message.retry_after = max(delay or 0, 0) / 1000
        return message

    broker.enqueue = enqueue


class Worker:
    """One process of what `dramatiq` would be, less its consumers."""

    def __init__(self, broker: RabbitmqBroker, channel: Channel) -> None:
        self._broker, self._channel = broker, channel
        # A job is acked on its reply, so the retry or the next message that it sent must be safe.
        broker.confirm_delivery = True
        del broker.channel
        _keep_retries_back(broker)

    def run(self, threads: int) -> None:
        broker = self._broker
        declare_until_done(self._declare)
        # Middleware is told of a worker. This one is never started, so it consumes nothing.
        worker = dramatiq.Worker(broker, worker_threads=threads)
        broker.emit_before("worker_boot", worker)
        broker.emit_after("worker_boot", worker)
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
        self._thread = WorkerThread(
            broker=broker, consumers=defaultdict(lambda: us), work_queue=us, worker_timeout=0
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
        if job.claim is not None and job.deferred:
            message.options["retries"] = message.options.get("retries", 0) + job.deferred
        delivery = dramatiq.MessageProxy(message) if job.claim is None else _Claimed(message)
        try:
            self._broker.get_actor(message.actor_name)
        except ActorNotFound as error:
            delivery.fail()
            delivery.stuff_exception(error)
            self.post_process_message(delivery)
        else:
            self._thread.process_message(delivery)
        return self._reply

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

    def post_process_message(self, delivery: dramatiq.MessageProxy) -> None:
        error = delivery._exception
        if delivery.failed:
            told = "".join(traceback.format_exception(error)) if error else "middleware failed it"
            self._reply = failure("reject", told)
        elif isinstance(delivery, _Claimed) and delivery.retry_after is not None:
            self._reply = {"outcome": "defer", "after": delivery.retry_after}
        else:
            # After an error, the next try is a new message. This one commits nothing.
            self._reply = {"outcome": "done"} if error else done(current())
        event = "nack" if delivery.failed else "ack"
        self._broker.emit_before(event, delivery)
        self._broker.emit_after(event, delivery)

    def task_done(self) -> None:
        """There is no work queue to tell."""
