"""One event loop for all the coroutines of a framework's tasks, so that they share connections."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any

from leasehold._coroutines import await_unless_stopped, new_loop
from leasehold._threads import start_thread

_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def await_on_shared_loop(coroutine: Coroutine[Any, Any, object]) -> object:
    """Waits in this thread until the coroutine has ended. It sees this thread's context."""
    loop = _started_loop()
    tasks: list[asyncio.Task[object]] = []
    ended: Future[asyncio.Task[object]] = Future()

    def start() -> None:
        tasks.append(loop.create_task(await_unless_stopped(coroutine)))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except BaseException:
        # A time limit is raised in the thread that waits, and must stop the coroutine too.
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        wait([ended])
        raise
    return task.result()


def _started_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = new_loop()
            start_thread(_loop.run_forever)
        return _loop
