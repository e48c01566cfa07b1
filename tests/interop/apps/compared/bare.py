"""An app with no retries, with pickled messages, and with priorities."""

import os
import threading
import time
from functools import partial
from unittest import mock

import dramatiq

# This module can be found only through the option `--path`.
import on_the_path  # noqa: F401
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import CurrentMessage, TimeLimit

from compared import deeds
from compared.witness import Witness, record, step
from leasehold import _timeouts

# A test cannot wait for the whole grace.
_timeouts.GRACE = 0.5
BLOCKS_FOR = 4

dramatiq.set_encoder(dramatiq.PickleEncoder())
middleware = [Witness(), CurrentMessage(), TimeLimit(interval=50)]
dramatiq.set_broker(
    RabbitmqBroker(url=os.environ["APP_BROKER"], middleware=middleware, max_priority=5)
)
actor = partial(dramatiq.actor, queue_name=os.environ["APP_QUEUE"])


@actor
def plain(deed, *args):
    getattr(deeds, deed)(*args)


@actor(priority=0)
def urgent():
    pass


@actor(priority=100)
def idle():
    pass


@actor
def lets_messages_gather(count):
    """Only Dramatiq's own worker has consumers, and a work queue in which messages overtake."""
    record("gathering")
    while Witness.worker.consumers and Witness.worker.work_queue.qsize() < count:
        time.sleep(deeds.POLL)


@actor
def pauses_the_worker():
    worker, thread = Witness.worker, threading.current_thread()
    # A consumer that pauses gives its messages back, which would disturb the next probes.
    with mock.patch.object(worker, "consumers", {}):
        # The call waits for this thread to pause, so another thread must make it.
        pausing = threading.Thread(target=worker.pause, daemon=True)
        pausing.start()
        while pausing.is_alive() and not thread.paused:
            time.sleep(deeds.POLL)
        step("is paused" if thread.paused else "goes on")
        worker.resume()


@actor(time_limit=100)
def blocks():
    """Dramatiq cannot interrupt a call into C."""
    if CurrentMessage.get_current_message().redelivered:
        step("runs again")
    else:
        time.sleep(BLOCKS_FOR)


@actor
def dies():
    if not CurrentMessage.get_current_message().redelivered:
        os._exit(1)
    record("survived")
