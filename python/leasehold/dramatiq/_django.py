"""Where a Dramatiq actor's Django transaction begins and ends."""

from typing import Any

from leasehold._django import task_transaction
from leasehold._job import current


class _ActorInTransaction:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with task_transaction(current(), self._actor.fn):
            return self._actor(*args, **kwargs)


class BrokerWithTransactions:
    """The broker as a worker thread sees it.

    Only the call that the thread makes is wrapped. So the commit precedes every `after_` hook, and
    an actor that another one calls as a plain function stays in its caller's transaction.
    """

    def __init__(self, broker: Any) -> None:
        self._broker = broker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._broker, name)

    def get_actor(self, name: str) -> _ActorInTransaction:
        return _ActorInTransaction(self._broker.get_actor(name))
