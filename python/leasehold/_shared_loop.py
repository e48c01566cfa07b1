"""One event loop for all the coroutines of a process, so that they can share connections."""

import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

_starting = threading.Lock()
_loop: "asyncio.AbstractEventLoop | None" = None


def await_on_shared_loop(coroutine: Coroutine[Any, Any, object]) -> object:
    """Waits in this thread. The coroutine sees this thread's context variables."""
    import asyncio  # A process that has no coroutine should not pay for its import.

    global _loop
    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop)
    try:
        return future.result()
    finally:
        # A time limit is raised in the thread that waits, and must stop the coroutine too.
        future.cancel()
