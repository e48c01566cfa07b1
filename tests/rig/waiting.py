"""Waiting with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Generous, as a test that passes never waits this long and the machine may be busy.
PATIENCE = 30.0
POLL = 0.03


def wait_for(
    what: str, condition: Callable[[], T | None], timeout: float = PATIENCE, every: float = POLL
) -> T:
    """Polls `condition` and returns its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(every)
    return value


def holds_for(what: str, condition: Callable[[], object], seconds: float) -> None:
    """Checks that `condition` stays true: for the promises that something does not happen."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return
        time.sleep(POLL)
    raise AssertionError(f"expected for {seconds:g} s: {what}")
