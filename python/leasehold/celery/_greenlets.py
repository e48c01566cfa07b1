"""Stops one task of a gevent or eventlet pool when the daemon says so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from leasehold._job import Job, stop_of
from leasehold._stops import Stopped


@contextmanager
def stopping_this_greenlet(job: Job, pool: str) -> Iterator[None]:
    """A stop notice for the job raises `Stopped` in the block, where it waits."""
    library = import_module("gevent" if pool == "gevent" else "eventlet.greenthread")
    greenlet, may_raise = library.getcurrent(), True

    def interrupt(say_stopping: Callable[[], None]) -> None:
        nonlocal may_raise
        # A second notice must not interrupt the task's `finally` blocks.
        if may_raise:
            may_raise = False
            library.kill(greenlet, Stopped(job.stop_reason))
        say_stopping()

    stop = stop_of(job)
    assert stop is not None, "a process with a pool of greenlets asks for stop notices"
    with stop.interrupting_with(interrupt):
        yield
