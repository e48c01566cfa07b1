"""A task's time limits, which each kind of pool keeps as it does under Celery."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery._state import get_current_worker_task
from celery.exceptions import SoftTimeLimitExceeded

from leasehold._channel import Channel
from leasehold._job import Job
from leasehold._timeouts import GRACE

# A job's timeout starts at this many seconds, as long as RabbitMQ's default ack timeout allows.
TIMEOUT = 24 * 60


class GreenletTimedOutError(BaseException):
    """A task's `except Exception` must not catch its hard limit."""


def time_limits_of(request: Any, worker: Any) -> tuple[float | None, float | None]:
    """The hard and the soft limit. Before Celery 5.7, only the worker has the app's own."""
    (hard, soft), task = request.time_limits, request.task
    return (
        hard or task.time_limit or worker.time_limit,
        soft or task.soft_time_limit or worker.soft_time_limit,
    )


def raise_in_task_on_signals() -> None:
    """As in Celery's pool, a task that is stopped gets to run its `finally` blocks."""

    def raise_soft_limit(*_: object) -> None:
        # A signal that comes just after the task has ended must not hit what follows.
        if get_current_worker_task() is not None:
            raise SoftTimeLimitExceeded

    signal.signal(signal.SIGUSR1, raise_soft_limit)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextmanager
def limits_of_process(channel: Channel, job: Job, request: Any, worker: Any) -> Iterator[None]:
    """The daemon keeps the hard limit, as only another process can stop a task inside C code."""
    hard, soft = time_limits_of(request, worker)
    if hard:
        channel.set_timeout(job, hard, is_final=not _is_requeued_at_limit(request.task))
    elif soft and soft + GRACE > TIMEOUT:
        channel.set_timeout(job, soft + GRACE)
    thread = threading.get_ident()

    def interrupt() -> None:
        request.on_timeout(True, soft)
        signal.pthread_kill(thread, signal.SIGUSR1)

    def show_where_it_stands() -> None:
        # The last of a child's output goes into the dead letter.
        traceback.print_stack(sys._current_frames()[thread], limit=5, file=sys.__stderr__)

    with (
        _timer(soft, interrupt),
        _timer(hard and max(hard - 0.1, 0.9 * hard), show_where_it_stands),
    ):
        yield


@contextmanager
def _timer(seconds: float | None, function: Callable[[], None]) -> Iterator[None]:
    """Tasks may use SIGALRM themselves, so the timer is a thread."""
    if not seconds:
        yield
        return
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def limits_of_greenlet(request: Any, worker: Any) -> Iterator[None]:
    from gevent import Timeout

    hard, _ = time_limits_of(request, worker)
    with Timeout(hard or None, GreenletTimedOutError(hard)):
        yield


def _is_requeued_at_limit(task: Any) -> bool:
    acks = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
    return bool(task.acks_late and not acks)
