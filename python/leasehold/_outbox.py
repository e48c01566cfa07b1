"""Sending a job or a message from an application's own transaction in PostgreSQL."""

import json
from typing import Any, NamedTuple

from leasehold import _drivers
from leasehold._durations import Duration, as_written
from leasehold._tasks import TaskMessage, messages_of

# JSON and intervals go as text, so that no codec of the user's encodes them a second time.
_TEXT = "CAST(%s AS text)"
_JSONB = f"CAST({_TEXT} AS jsonb)"
_ENQUEUE = f"SELECT leasehold.enqueue(%s, {_TEXT}, %s, CAST({_TEXT} AS interval), {_JSONB})"
_PUBLISH = f"SELECT leasehold.publish(%s, %s, CAST(%s AS bytea), {_JSONB}, %s, {_JSONB}, %s)"

Headers = dict[str, Any] | None


class _Sending(NamedTuple):
    """The calls that send something, each as a statement and its values, and what to return."""

    calls: list[tuple[Any, ...]]
    returned: Any


def enqueue(
    connection: object,
    job: object,
    payload: object = None,
    *,
    id: str | None = None,
    delay: Duration | None = None,
    headers: Headers = None,
) -> Any:
    """Sends a job if and only if the connection's transaction commits, and returns its message id.

    `connection` is a cursor or a connection of psycopg 2 or 3, SQLAlchemy or Django, or a
    SQLAlchemy session. `job` is a job's name. It may also be a Celery signature, for which this
    returns the `AsyncResult`, or a Dramatiq message, for which it returns the message.
    """
    return _send(connection, _of_job(job, payload, id, delay, headers))


async def enqueue_async(
    connection: object,
    job: object,
    payload: object = None,
    *,
    id: str | None = None,
    delay: Duration | None = None,
    headers: Headers = None,
) -> Any:
    """As `enqueue`, for an asynchronous connection of asyncpg, psycopg or SQLAlchemy."""
    return await _send_async(connection, _of_job(job, payload, id, delay, headers))


def publish(
    connection: object,
    exchange: str,
    routing_key: str,
    payload: object,
    *,
    headers: Headers = None,
    id: str | None = None,
    mandatory: bool = False,
) -> str:
    """Publishes to an exchange if and only if the transaction commits, and returns the message id.

    A payload of `bytes` is sent as it is, and any other as JSON. A `mandatory` message waits
    while no queue takes it.
    """
    return str(
        _send(connection, _of_publication(exchange, routing_key, payload, headers, id, mandatory))
    )


async def publish_async(
    connection: object,
    exchange: str,
    routing_key: str,
    payload: object,
    *,
    headers: Headers = None,
    id: str | None = None,
    mandatory: bool = False,
) -> str:
    """As `publish`, for an asynchronous connection."""
    sending = _of_publication(exchange, routing_key, payload, headers, id, mandatory)
    return str(await _send_async(connection, sending))


def _send(connection: object, sending: _Sending) -> Any:
    if _drivers.is_async(connection):
        raise TypeError("this connection is asynchronous; await enqueue_async or publish_async")
    for call in sending.calls:
        _drivers.execute(connection, *call)
    return sending.returned


async def _send_async(connection: object, sending: _Sending) -> Any:
    if not _drivers.is_async(connection):
        raise TypeError("this connection is not asynchronous; call enqueue or publish")
    if hasattr(connection, "acquire"):
        raise TypeError("a pool would send outside your transaction; give the connection")
    for call in sending.calls:
        await _drivers.execute_async(connection, *call)
    return sending.returned


def _as_json(value: object) -> str:
    return json.dumps(value, allow_nan=False)


def _or_random(id: str | None) -> str:
    import uuid  # It would slow the start of a handler that sends nothing.

    return str(uuid.uuid4() if id is None else id)


def _of_job(
    job: object, payload: object, id: str | None, delay: Duration | None, headers: Headers
) -> _Sending:
    if not isinstance(job, str):
        messages, returned = messages_of(job, payload, id, delay, headers)
        return _Sending([_publish_call(message) for message in messages], returned)
    id, written = _or_random(id), as_written(delay)
    interval = written if isinstance(written, str | None) else f"{written:.6f} seconds"
    return _Sending([(_ENQUEUE, job, _as_json(payload), id, interval, _as_json(headers))], id)


def _of_publication(
    exchange: str,
    routing_key: str,
    payload: object,
    headers: Headers,
    id: str | None,
    mandatory: bool,
) -> _Sending:
    id = _or_random(id)
    if isinstance(payload, bytes):
        body, properties = payload, {}
    else:
        body, properties = _as_json(payload).encode(), {"content_type": "application/json"}
    values = exchange, routing_key, body, _as_json(headers), id, _as_json(properties), mandatory
    return _Sending([(_PUBLISH, *values)], id)


def _publish_call(task: TaskMessage) -> tuple[Any, ...]:
    headers, properties = _as_json(task.headers), _as_json(task.properties)
    address = task.exchange, task.routing_key
    return _PUBLISH, *address, task.body, headers, task.id, properties, task.is_mandatory
