"""Waiting with a deadline."""

import math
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


def wait_for_count(
    what: str,
    count: Callable[[], float],
    goal: float,
    timeout: float = PATIENCE,
    every: float = POLL,
    *,
    or_more: bool = False,
) -> None:
    """Waits until `count` is `goal`.

    The timeout starts anew whenever the count comes nearer than it has been. So a test of many jobs
    fails if they stand still, and not if the machine is slow.
    """
    nearest, deadline = math.inf, math.inf
    while (counted := count()) < goal or (counted > goal and not or_more):
        if abs(goal - counted) < nearest:
            nearest, deadline = abs(goal - counted), time.monotonic() + timeout
        elif time.monotonic() > deadline:
            raise TimeoutError(f"{what}: {counted:g}, and no nearer to {goal:g} for {timeout:g} s")
        time.sleep(every)


def holds_for(what: str, condition: Callable[[], object], seconds: float) -> None:
    """Checks that `condition` stays true: for the promises that something does not happen."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return
        time.sleep(POLL)
    raise AssertionError(f"expected for {seconds:g} s: {what}")
