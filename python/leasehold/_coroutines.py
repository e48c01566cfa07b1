"""Awaits a job's coroutine so that a stop notice cancels it.

Importing asyncio would double the start-up time of a handler that has no use for it, so this module
is imported only once there is a coroutine.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from typing import Any, TypeVar

from leasehold._job import running, stop_of
from leasehold._stops import Stopped

T = TypeVar("T")

# The calls that the job's coroutine has given to other threads, and that have not returned.
_calls_in_threads: ContextVar[set[Future[Any]]] = ContextVar("leasehold calls in threads")


class _Executor(ThreadPoolExecutor):
    """Notes each call of `asyncio.to_thread`, which goes on when its coroutine is cancelled."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = super().submit(function, *args, **kwargs)
        if (calls := _calls_in_threads.get(None)) is not None:
            calls.add(future)
            future.add_done_callback(calls.discard)
        return future


def new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Executor(thread_name_prefix="asyncio"))
    return loop


def runner_for_this_thread(loop: asyncio.AbstractEventLoop) -> asyncio.Runner:
    asyncio.set_event_loop(loop)
    return asyncio.Runner(loop_factory=lambda: loop)


async def await_unless_stopped(coroutine: Coroutine[Any, Any, T]) -> T:
    """Call this in the running job's context. It raises `Stopped` once a stopped job has ended."""
    if (stop := stop_of(running.get())) is None:
        return await coroutine
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    may_cancel = True

    def cancel(say_stopping: Callable[[], None]) -> None:
        nonlocal may_cancel
        # A second notice must not interrupt the coroutine's `finally` blocks.
        if may_cancel and task is not None:
            may_cancel = False
            task.cancel()
        # The answer comes from the loop. If the job blocks that, the daemon hears nothing and kills
        # the process, so that the other jobs on the loop run again and do not time out.
        loop.call_soon(say_stopping)

    def interrupt(say_stopping: Callable[[], None]) -> None:
        loop.call_soon_threadsafe(cancel, say_stopping)

    calls: set[Future[Any]] = set()
    _calls_in_threads.set(calls)
    try:
        with closing(coroutine), stop.interrupting_with(interrupt):
            return await coroutine
    except (asyncio.CancelledError, BaseExceptionGroup) as error:
        if stop.reason is None:
            raise
        raise Stopped(stop.reason) from error
    finally:
        may_cancel = False
        if stop.reason is not None:
            await asyncio.gather(*map(asyncio.wrap_future, calls.copy()), return_exceptions=True)
