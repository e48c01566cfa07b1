"""The exceptions with which a function says how its job ends, and the replies that they become."""

import traceback
from typing import ClassVar

from leasehold._durations import Duration, as_written
from leasehold._outputs import Reply


def failure(outcome: str, error: object) -> Reply:
    # A file name in an error can hold half of a surrogate pair, which is not text.
    return {"outcome": outcome, "error": str(error).encode(errors="backslashreplace").decode()}


class Outcome(Exception):
    _name: ClassVar[str]
    after: Duration | None = None


class Retry(Outcome):
    """Spends an attempt, as any exception does. The next one starts no sooner than `after`."""

    _name = "retry"

    def __init__(self, error: str = "", *, after: Duration | None = None) -> None:
        super().__init__(error)
        self.after = after


class Reject(Outcome):
    """Sends the job to the dead letters at once."""

    _name = "reject"


class Defer(Outcome):
    """Runs the job again after a while, and spends no attempt."""

    _name = "defer"

    def __init__(self, after: Duration) -> None:
        super().__init__()
        self.after = after


class Unavailable(Outcome):
    """What the job depends on is down: its kind backs off, and no attempt is spent."""

    _name = "unavailable"


def reply_to_error(error: BaseException) -> Reply:
    if isinstance(error, Outcome):
        return failure(error._name, error) | {"after": as_written(error.after)}
    return failure("retry", "".join(traceback.format_exception(error)))
