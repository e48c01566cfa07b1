"""The messages that Celery or Dramatiq would publish for a task, made without publishing them.

The package depends on neither framework, so each is imported only once one of its objects is given.
"""

import json
import time
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from leasehold._durations import Duration, as_written

JSON = "application/json"
_CELERY_PROPERTIES = ("correlation_id", "reply_to", "priority")


class TaskMessage(NamedTuple):
    task: str
    id: str
    exchange: str
    routing_key: str
    body: bytes
    headers: dict[str, Any] | None
    properties: dict[str, Any]
    # Whether the message must reach a queue. A broadcast may have no listener.
    is_mandatory: bool = True


def messages_of(
    task: Any, payload: object, id: str | None, delay: Duration | None, headers: Any
) -> tuple[list[TaskMessage], Any]:
    """Returns the task's messages, and what the framework's own way of sending it would return."""
    seconds, id = as_written(delay), None if id is None else str(id)
    if payload is not None:
        raise TypeError("a signature or a message has its arguments, so give no payload beside it")
    if isinstance(seconds, str):
        raise TypeError("give a task's delay in seconds, or as a timedelta")
    packages = {each.__module__.partition(".")[0] for each in task.__class__.__mro__}
    if "celery" in packages and isinstance(task, dict):
        return _of_celery(task, id, seconds, headers)
    # A pipeline is sent as its first message, which carries the others.
    first = task.messages[0] if hasattr(task, "messages") else task
    if "dramatiq" in packages and hasattr(first, "message_id"):
        if headers:
            raise TypeError("Dramatiq's messages have options, and no headers")
        return _of_dramatiq(first.copy(message_id=id or first.message_id), seconds)
    raise TypeError(
        "give a job's name, a Celery signature such as task.s(…), or a Dramatiq message such as "
        f"actor.message(…), and not a {type(task).__name__}"
    )


def as_follow_ups(task: Any, payload: object, id: str | None, headers: Any) -> list[dict[str, Any]]:
    """The entries of a reply's `enqueue`. The daemon finds each one's job by its task's name."""
    follow_ups = []
    for message in messages_of(task, payload, id, None, headers)[0]:
        try:
            body = json.loads(message.body)
        except ValueError:
            raise TypeError(
                f"a follow-up is JSON, and {message.task} is not sent as that"
            ) from None
        follow_ups.append(
            {"job": message.task, "payload": body, "id": message.id, "headers": message.headers}
        )
    return follow_ups


def _of_dramatiq(message: Any, seconds: float | None) -> tuple[list[TaskMessage], Any]:
    import dramatiq
    from dramatiq.common import dq_name

    delay = None if seconds is None else round(1000 * seconds)
    if delay is not None:
        eta = round(1000 * time.time()) + delay
        message = message.copy(queue_name=dq_name(message.queue_name), options={"eta": eta})
    # Middleware, such as that of a tracer, adds to the message's options here.
    broker = dramatiq.get_broker()
    broker.emit_before("enqueue", message, delay)
    properties = {"priority": message.options.get("broker_priority")}
    if isinstance(dramatiq.get_encoder(), dramatiq.JSONEncoder):
        properties["content_type"] = JSON
    names = message.actor_name, message.message_id, "", message.queue_name
    made = TaskMessage(*names, message.encode(), None, properties)
    broker.emit_after("enqueue", message, delay)
    return [made], message


# While this is set, the messages of Celery's tasks are added to it and are not published.
_kept_back: ContextVar[list[TaskMessage] | None] = ContextVar("leasehold messages", default=None)


def _of_celery(
    signature: Any, id: str | None, seconds: float | None, headers: Any
) -> tuple[list[TaskMessage], Any]:
    # `apply_async` takes a producer, but a chain or a chord does not pass that on to its tasks.
    amqp = signature.app.amqp
    if getattr(amqp.send_task_message, "func", None) is not _send_or_keep_back:
        amqp.send_task_message = partial(_send_or_keep_back, amqp.send_task_message)
    options = {"task_id": id, "countdown": seconds, "headers": headers}
    messages: list[TaskMessage] = []
    token = _kept_back.set(messages)
    try:
        result = signature.apply_async(**{key: it for key, it in options.items() if it is not None})
    finally:
        _kept_back.reset(token)
    return messages, result


def _send_or_keep_back(send: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    if (messages := _kept_back.get()) is None:
        return send(producer, name, message, **options)
    # The event would say that the task is sent, which is not known before the commit.
    return send(_Recorder(name, messages), name, message._replace(sent_event=None), **options)


class _Recorder:
    """Stands in for kombu's producer."""

    connection = None

    def __init__(self, task: str, messages: list[TaskMessage]) -> None:
        self._task, self._messages = task, messages

    def publish(self, body: object, *, headers: dict[str, Any], **options: Any) -> None:
        from kombu.compression import compress
        from kombu.serialization import dumps
        from kombu.utils.encoding import ensure_bytes

        content_type, encoding, encoded = dumps(body, options["serializer"])
        encoded = ensure_bytes(encoded)
        if options["compression"]:
            encoded, headers["compression"] = compress(encoded, options["compression"])
        properties = {name: options.get(name) for name in _CELERY_PROPERTIES}
        properties |= {"content_type": content_type, "content_encoding": encoding}
        exchange = getattr(options["exchange"], "name", options["exchange"]) or ""
        names = self._task, options["correlation_id"], exchange, options["routing_key"] or ""
        self._messages.append(
            TaskMessage(*names, encoded, headers or None, properties, bool(options["declare"]))
        )
