"""Lets other threads have a function called in the event loop of Celery's worker."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def caller_in_event_loop(worker: Any, function: Callable[[], None]) -> Callable[[], None]:
    """Returns a function for any thread. Several calls of it may lead to one of `function`."""
    # With gevent or eventlet Celery has no loop of its own, and any greenlet may do the work.
    if worker.hub is None:
        return function
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    register = worker.register_with_event_loop

    def wake() -> None:
        with suppress(BlockingIOError):
            writer.send(b".")

    def on_wake() -> None:
        reader.recv(4096)
        function()

    # Celery empties the loop whenever it loses the broker, and then calls this again.
    def register_with_event_loop(hub: Any) -> None:
        register(hub)
        hub.add_reader(reader.fileno(), on_wake)

    worker.register_with_event_loop = register_with_event_loop
    return wake
