"""The messages that middleware sends for an actor: retries, next steps and callbacks.

A job is acked on its reply, so by then each of them must be in the broker, or the job must fail.
Dramatiq only logs an error in a middleware's hook, so this module notes those that lose a message.
"""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import dramatiq
from dramatiq.errors import ConnectionClosed
from dramatiq.middleware import Callbacks, GroupCallbacks, Pipelines, Retries
from pika.exceptions import AMQPConnectionError, NackError

from leasehold._broker_waits import PAUSE, SEND_PATIENCE
from leasehold._job import Job, defers_retries, must_end_as_stopped
from leasehold._outcomes import RunAgain
from leasehold._stops import Stopped

# Any error in a hook of these leaves a message unsent, also one that precedes the sending.
_SENDING_MIDDLEWARE = (Callbacks, GroupCallbacks, Pipelines, Retries)

logger = logging.getLogger("leasehold")


class Delivery(dramatiq.MessageProxy):
    """A job's message, and what has become of the messages that middleware sent for it."""

    def __init__(self, message: dramatiq.Message[Any], job: Job) -> None:
        super().__init__(message)
        self._job = job
        self.defers_retries = defers_retries(job)
        self.retry_after: float | None = None
        self.has_sent = False
        self.is_retry_sent = False
        self.send_error: Exception | None = None

    @property
    def is_left_to_daemon(self) -> bool:
        """Whether the daemon decides what follows this run, so Dramatiq must not retry it too."""
        return isinstance(self._exception, RunAgain | Stopped)

    @property
    def redelivered(self) -> bool:
        """Whether an earlier run has died, which Dramatiq's own messages learn from RabbitMQ."""
        return self._job.attempt > 1


current_delivery: ContextVar[Delivery | None] = ContextVar("leasehold delivery", default=None)


def watch_sending(broker: Any) -> None:
    broker.confirm_delivery = True
    del broker.channel
    broker.enqueue = partial(_enqueue, broker.enqueue)
    broker.emit_after = partial(_emit_after, broker.emit_after)


def watch_middleware(broker: Any) -> None:
    """Call this once the broker has all its middleware."""
    for middleware in broker.middleware:
        if isinstance(middleware, _SENDING_MIDDLEWARE):
            hook = partial(_send_what_follows, middleware.after_process_message)
            middleware.after_process_message = hook  # type: ignore[method-assign]


def _send_what_follows(hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    delivery = current_delivery.get()
    if delivery is None or not delivery.is_left_to_daemon:
        _noting_errors(hook, *args, **kwargs)


def _emit_after(emit: Callable[..., None], signal: str, *args: Any, **kwargs: Any) -> None:
    if signal == "process_message" and (delivery := current_delivery.get()):
        # The actor has seen the errors of its own messages, and may have dealt with them.
        delivery.has_sent, delivery.send_error = False, None
        if must_end_as_stopped(job := delivery._job) and not delivery.is_left_to_daemon:
            stopped = Stopped(job.stop_reason)
            stopped.__cause__ = delivery._exception
            delivery.stuff_exception(stopped)
            kwargs = {"exception": stopped}
    emit(signal, *args, **kwargs)


def _enqueue(send: Callable[..., Any], message: Any, **options: Any) -> Any:
    if (delivery := current_delivery.get()) is None:
        return send(message, **options)
    if message is delivery and delivery.defers_retries:
        delivery.retry_after = max(options.get("delay") or 0, 0) / 1000
        return message
    sent = _noting_errors(_send_patiently, partial(send, message, **options))
    delivery.has_sent = True
    delivery.is_retry_sent |= message.message_id == delivery.message_id
    return sent


def _noting_errors(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if delivery := current_delivery.get():
            delivery.send_error = error
        raise


def _send_patiently(send: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + SEND_PATIENCE
    while True:
        try:
            return send()
        except (ConnectionClosed, OSError) as error:
            # Dramatiq also reports a refusal that will not pass as a closed connection.
            cause = error.message if isinstance(error, ConnectionClosed) else error
            may_pass = isinstance(cause, AMQPConnectionError | NackError | OSError)
            if not may_pass or time.monotonic() > deadline:
                raise
            logger.warning("cannot send a message, and will try again: %r", cause)
        time.sleep(PAUSE)
