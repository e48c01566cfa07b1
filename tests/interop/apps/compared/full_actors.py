"""The actors of `full_broker`, which all do the deed that a message names."""

import asyncio
import os
from functools import partial

import dramatiq
from dramatiq.middleware import CurrentMessage

from compared import deeds
from compared.witness import record, step

actor = partial(dramatiq.actor, queue_name=os.environ["APP_QUEUE"])


def do(deed, /, *args, **kwargs):
    step(f"runs {deed}")
    return getattr(deeds, deed)(*args, **kwargs)


class OwnActor(dramatiq.Actor):
    def __call__(self, *args, **kwargs):
        step("in the app's own class")
        return super().__call__(*args, **kwargs)


class Generic(dramatiq.GenericActor):
    class Meta:
        queue_name = os.environ["APP_QUEUE"]

    def perform(self, *args):
        return do(*args)


@actor
def callback(message, outcome):
    step(f"called back for {message['actor_name']} with {outcome}")


@actor
async def coroutine(deed, *args):
    await asyncio.sleep(0)
    step(f"awaits for {CurrentMessage.get_current_message().message_id}")
    if deed != "never_ends":
        return do(deed, *args)
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        step("is cancelled")
        raise


actor(do, actor_name="plain")
actor(do, actor_name="uncounted")
actor(do, actor_name="Odd name: é/*")
for option, options in {
    "actor_class": {"actor_class": OwnActor},
    "broker": {"broker": dramatiq.get_broker()},
    "queue_name": {"queue_name": os.environ["APP_OTHER_QUEUE"]},
    "max_age": {"max_age": 1000},
    "time_limit": {"time_limit": 500},
    "notify_shutdown": {"notify_shutdown": True, "max_retries": 0},
    "on_success": {"on_success": "callback"},
    "on_failure": {"on_failure": "callback"},
    "on_retry_exhausted": {"on_retry_exhausted": "callback"},
    "pipe_ignore": {"pipe_ignore": True},
    "pipe_target": {"pipe_target": callback.message().asdict()},
    "max_retries": {"max_retries": 2},
    "min_backoff": {"min_backoff": 400},
    "max_backoff": {"min_backoff": 600_000, "max_backoff": 20},
    "retry_when": {"retry_when": lambda retries, _: retries < 2},
    "throws": {"throws": ValueError},
    "store_results": {"store_results": False},
    "result_ttl": {"result_ttl": 3_600_000},
}.items():
    actor(do, actor_name=f"with_{option}", **options)

record("middleware", names=[type(each).__name__ for each in dramatiq.get_broker().middleware])
