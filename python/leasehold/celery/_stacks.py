"""Where Celery keeps the running task and its request.

Celery's own stacks belong to a thread. These belong to a context, so that an `async` task finds
its `self.request` on the loop that it shares with other tasks.
"""

from contextvars import ContextVar
from importlib import import_module
from typing import Any


class ContextStack:
    def __init__(self) -> None:
        self._items: ContextVar[tuple[Any, ...]] = ContextVar("Celery's stack", default=())

    def push(self, item: Any) -> None:
        self._items.set((*self._items.get(), item))

    def pop(self) -> Any:
        items = self._items.get()
        self._items.set(items[:-1])
        return items[-1] if items else None

    @property
    def top(self) -> Any:
        items = self._items.get()
        return items[-1] if items else None

    @property
    def stack(self) -> list[Any]:
        return list(self._items.get())

    def __len__(self) -> int:
        return len(self._items.get())


def use_context_stacks() -> None:
    """Call this before the rest of Celery is imported, which makes its stacks at once."""
    vars(import_module("celery.utils.threads"))["LocalStack"] = ContextStack
