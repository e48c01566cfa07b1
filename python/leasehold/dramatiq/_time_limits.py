"""A job's timeout, which must come later than the time limit that Dramatiq raises in its actor."""

import math
from typing import Any

import dramatiq
from dramatiq.middleware import TimeLimit

# The actor has so many seconds to report that it has met its own time limit.
GRACE = 30
# No job can have a longer timeout.
LONGEST = 30 * 24 * 3600


def timeout_for(limit_in_milliseconds: float) -> int:
    """The timeout in seconds."""
    return math.ceil(min(limit_in_milliseconds / 1000 + GRACE, LONGEST))


def own_timeout(message: dramatiq.Message[Any], actor: dramatiq.Actor[Any, Any]) -> int | None:
    """The timeout in seconds, if the message or its actor has a time limit that takes effect."""
    limit = message.options.get("time_limit") or actor.options.get("time_limit")
    if not (limit and isinstance(limit, int | float) and limit > 0):
        return None
    is_enforced = any(isinstance(each, TimeLimit) for each in actor.broker.middleware)
    return timeout_for(limit) if is_enforced else None
