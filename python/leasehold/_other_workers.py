"""What `current()` gives a task that runs under Celery's or Dramatiq's own worker.

A team that has moved to leasehold must be able to go back, or run both workers, without changing
its tasks again. So a transaction still commits there, though nothing makes it take effect once.
"""

import json
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from leasehold import _drivers
from leasehold._durations import Duration, as_written
from leasehold._progress import encode_checkpoint
from leasehold._transaction import TransactionBlock

_CHECKPOINT = "_leasehold_checkpoint"


def is_running_a_task() -> bool:
    if _celery_task() is not None:
        return True
    dramatiq = sys.modules.get("dramatiq.worker")
    return dramatiq is not None and isinstance(threading.current_thread(), dramatiq.WorkerThread)


def _celery_task() -> Any:
    celery = sys.modules.get("celery._state")
    return celery.get_current_worker_task() if celery else None


def _attributes_of_run() -> Any:
    """Those of Celery's request or of Dramatiq's message, which last for one run of a task."""
    if (task := _celery_task()) is not None:
        return vars(task.request)
    # Without its optional middleware, Dramatiq keeps the message only in this call's arguments.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "WorkerThread.process_message":
            return vars(frame.f_locals["message"])
    return {}


# The follow-ups of the `transaction` block that is open, which are sent once it has committed.
_unsent: ContextVar[list[Callable[[], object]] | None] = ContextVar("follow-ups", default=None)


class JobOfOtherWorker:
    """It counts as false, so that a task can tell that leasehold is not running it."""

    is_draining = False
    stop_reason = None

    def __init__(self) -> None:
        self._run = _attributes_of_run()

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        error = AttributeError if name.startswith("_") else LookupError
        raise error(f"only a task that leasehold runs has `{name}`")

    @property
    def checkpoint(self) -> Any:
        return json.loads(self._run.get(_CHECKPOINT, "null"))

    def save_checkpoint(self, value: object) -> None:
        """Only this run sees the value, so a later one starts from the beginning."""
        self._run[_CHECKPOINT] = encode_checkpoint(value)

    def report_progress(
        self, done: object = None, total: object = None, note: object = None
    ) -> None:
        """There is no daemon to show it."""

    def commit(self, cursor: object, result: object = None) -> None:
        """There is no claim to check."""

    def transaction(self, connection: object) -> "_PlainTransaction":
        return _PlainTransaction(connection)

    def enqueue(self, task: Any, *, delay: Duration | None = None, **options: Any) -> None:
        if isinstance(seconds := as_written(delay), str):
            raise TypeError("give a task's delay in seconds, or as a timedelta")
        send = _sender(task, seconds)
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
