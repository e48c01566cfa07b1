"""The timeout of a job whose message or actor has a time limit."""

from typing import Any

import dramatiq
from dramatiq.middleware import TimeLimit

from leasehold._timeouts import timeout_for


def own_timeout(message: dramatiq.Message[Any], actor: dramatiq.Actor[Any, Any]) -> int | None:
    """The timeout in seconds, if the message or its actor has a time limit that takes effect."""
    limit = message.options.get("time_limit") or actor.options.get("time_limit")
    if not (limit and isinstance(limit, int | float) and limit > 0):
        return None
    is_enforced = any(isinstance(each, TimeLimit) for each in actor.broker.middleware)
    return timeout_for(limit / 1000) if is_enforced else None
