"""What `current()` gives a task that runs under Celery's or Dramatiq's own worker.

A team that has moved to leasehold must be able to go back, or run both workers, without changing
its tasks again. So a transaction still commits there, though nothing makes it take effect once.
"""

import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from leasehold import _drivers
from leasehold._transaction import TransactionBlock


def is_running_a_task() -> bool:
    celery, dramatiq = sys.modules.get("celery._state"), sys.modules.get("dramatiq.worker")
    if celery is not None and celery.get_current_worker_task() is not None:
        return True
    return dramatiq is not None and isinstance(threading.current_thread(), dramatiq.WorkerThread)


# The follow-ups of the `transaction` block that is open, which are sent once it has committed.
_unsent: ContextVar[list[Callable[[], object]] | None] = ContextVar("follow-ups", default=None)


class JobOfOtherWorker:
    """It counts as false, so that a task can tell that leasehold is not running it."""

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        error = AttributeError if name.startswith("_") else LookupError
        raise error(f"only a task that leasehold runs has `{name}`")

    def commit(self, cursor: object, result: object = None) -> None:
        """There is no claim to check."""

    def transaction(self, connection: object) -> "_PlainTransaction":
        return _PlainTransaction(connection)

    def enqueue(self, task: Any, *, delay: float | timedelta | None = None, **options: Any) -> None:
        send = _sender(task, delay.total_seconds() if isinstance(delay, timedelta) else delay)
        if options.get("id") or options.get("headers"):
            send = partial(send, task_id=options.get("id"), headers=options.get("headers"))
        _send_after_commit(send)


def _send_after_commit(send: Callable[[], object]) -> None:
    django = sys.modules.get("django.db")
    connections = (
        django.connections.all(initialized_only=True)
        if django and sys.modules["django.conf"].settings.configured
        else []
    )
    if (unsent := _unsent.get()) is not None:
        unsent.append(send)
    elif in_transaction := [each for each in connections if each.in_atomic_block]:
        in_transaction[0].on_commit(send)
    else:
        send()


def _sender(task: Any, seconds: float | None) -> Callable[..., object]:
    if hasattr(task, "apply_async"):
        return partial(task.apply_async, countdown=seconds)
    if not hasattr(task, "actor_name"):
        raise LookupError("only a task that leasehold runs can enqueue a job by its name")
    import dramatiq

    def send(task_id: str | None = None, headers: object = None) -> object:
        message = task.copy(message_id=task_id or task.message_id)
        delay = round(1000 * seconds) if seconds else None
        return dramatiq.get_broker().enqueue(message, delay=delay)

    return send


class _PlainTransaction(TransactionBlock):
    def __init__(self, connection: object) -> None:
        self._connection = connection

    @contextmanager
    def _run(self) -> Iterator[None]:
        with _follow_ups_sent_afterwards(), _drivers.transaction(self._connection):
            yield

    @asynccontextmanager
    async def _run_async(self) -> AsyncIterator[None]:
        with _follow_ups_sent_afterwards():
            async with _drivers.async_transaction(self._connection):
                yield


@contextmanager
def _follow_ups_sent_afterwards() -> Iterator[None]:
    unsent: list[Callable[[], object]] = []
    token = _unsent.set(unsent)
    try:
        yield
    finally:
        _unsent.reset(token)
    # The block may have been only a savepoint of a wider transaction.
    for send in unsent:
        _send_after_commit(send)
