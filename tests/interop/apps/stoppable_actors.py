"""The jobs of `stoppable` as Dramatiq actors."""

import stoppable
from actors import actor
from dramatiq.middleware import Shutdown

import leasehold

actor(stoppable.run, actor_name="work")
actor(stoppable.run, actor_name="brief")


@actor(notify_shutdown=True)
def notified(name):
    if leasehold.current().checkpoint is None:
        try:
            stoppable.run("obeys", name)
        except Shutdown:
            raise leasehold.Defer(0, checkpoint="interrupted") from None
    stoppable.note(name, leasehold.current().checkpoint)
