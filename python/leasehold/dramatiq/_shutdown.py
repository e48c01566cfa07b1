"""Raises `Shutdown` in the actors that have `notify_shutdown`, when the replica begins to drain."""

import logging
import threading
from typing import Any

import dramatiq
from dramatiq.middleware import Shutdown, ShutdownNotifications
from dramatiq.threading import raise_thread_exception

logger = logging.getLogger("leasehold")


class ShutdownNotifier:
    """Stands in for the manager of Dramatiq's middleware, which calls the last three methods.

    The daemon sends a drain notice for each job, and also for one that is just beginning.
    Dramatiq's own manager would interrupt an actor at each of them, or miss it.
    """

    def __init__(self, broker: dramatiq.Broker) -> None:
        self._broker = broker
        self._middleware: list[Any] = []
        self._threads: set[int] = set()
        self._has_begun = False
        self._lock = threading.Lock()

    def install(self) -> None:
        """Call this once the broker has all its middleware."""
        for each in self._broker.middleware:
            if isinstance(each, ShutdownNotifications):
                self._middleware.append(each)
        for each in self._middleware:
            each.manager = self

    def would_interrupt(self, message: dramatiq.Message[Any]) -> bool:
        if not self._has_begun or (actor := self._broker.actors.get(message.actor_name)) is None:
            return False
        return any(each.should_notify(actor, message) for each in self._middleware)

    def add_notification(self) -> None:
        with self._lock:
            if self._has_begun:
                raise Shutdown
            self._threads.add(threading.get_ident())

    def remove_notification(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())

    def shutdown(self) -> None:
        with self._lock:
            self._has_begun = True
            while self._threads:
                thread = self._threads.pop()
                logger.info(
                    "Worker shutdown notification. Raising exception in worker thread %r.", thread
                )
                raise_thread_exception(thread, Shutdown)  # type: ignore[no-untyped-call]
