"""A job's timeout, which must come later than the time limit that a framework gives its task."""

import math

# A task has so many seconds to report that it has met its own time limit.
GRACE = 30
# No job can have a longer timeout or a longer delay, in seconds.
LONGEST = 30 * 24 * 3600


def timeout_for(limit: float) -> int:
    """Both are in seconds."""
    return math.ceil(min(limit + GRACE, LONGEST))
