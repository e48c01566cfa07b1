"""Declaring a framework's queues at start-up, as its own worker does."""

import logging
import threading
import time
from collections.abc import Callable

from leasehold._broker_waits import PAUSE

logger = logging.getLogger("leasehold")


def declare_until_done(declare: Callable[[], None]) -> None:
    """Tries once before any job runs, and then in the background.

    It does not wait for the broker, since `leasehold try` runs a task with none.
    """

    def succeeds() -> bool:
        try:
            declare()
        except Exception as error:
            logger.warning("cannot declare the app's queues, and will try again: %r", error)
            return False
        return True

    def keep_trying() -> None:
        time.sleep(PAUSE)
        while not succeeds():
            time.sleep(PAUSE)

    if not succeeds():
        threading.Thread(target=keep_trying, daemon=True).start()
