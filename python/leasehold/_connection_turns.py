"""Lets the coroutines that share one connection have their transactions one after another."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class _Turns:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.holder: object = None


# Some drivers' connections cannot be referenced weakly, so the key has their `id`. An entry lasts
# only while a block uses it, and that block keeps its connection alive.
_by_connection: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, int], _Turns] = (
    WeakValueDictionary()
)


@asynccontextmanager
async def turn_on(connection: object, job: object) -> AsyncIterator[None]:
    """`job` is any object that stands for the running job."""
    # SQLAlchemy's `async_scoped_session` gives each task a session of its own when it is called.
    session = connection() if callable(connection) else connection
    turns = _by_connection.setdefault((asyncio.get_running_loop(), id(session)), _Turns())
    if turns.holder is job:
        raise RuntimeError("a job has one transaction; use a savepoint for a part of it")
    async with turns.lock:
        turns.holder = job
        try:
            yield
        finally:
            turns.holder = None
