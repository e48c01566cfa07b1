"""The exceptions with which a function says how its job ends, and the replies that they become."""

import traceback
from typing import ClassVar, Self

from leasehold._durations import Duration, as_written
from leasehold._outputs import Reply


def failure(outcome: str, error: object) -> Reply:
    # A file name in an error can hold half of a surrogate pair, which is not text.
    return {"outcome": outcome, "error": str(error).encode(errors="backslashreplace").decode()}


class Outcome(Exception):
    _name: ClassVar[str]
    after: Duration | None = None
    checkpoint: object = None


class RunAgain(Outcome):
    """An outcome after which the job runs again, so a framework must not see its task as failed."""

    @classmethod
    def inherit_from(cls, kind: type[Exception]) -> None:
        """Makes these outcomes count as an exception that the framework knows to be no failure.

        Catching them instead would take a wrapper around every task, which would slow short ones.
        """
        cls.__bases__ = (Outcome, kind)


class Retry(RunAgain):
    """Spends an attempt, as any exception does. The next one starts no sooner than `after`."""

    _name = "retry"

    def __init__(
        self, error: str = "", *, after: Duration | None = None, checkpoint: object = None
    ) -> None:
        super().__init__(error)
        self.after, self.checkpoint = after, checkpoint


class Reject(Outcome):
    """Sends the job to the dead letters at once."""

    _name = "reject"


class Defer(RunAgain):
    """Runs the job again after a while, and spends no attempt."""

    _name = "defer"

    def __init__(self, after: Duration, *, checkpoint: object = None) -> None:
        super().__init__()
        self.after, self.checkpoint = after, checkpoint


class Unavailable(RunAgain):
    """What the job depends on is down: its kind backs off, and no attempt is spent."""

    _name = "unavailable"


class CheckpointError(Exception):
    """A checkpoint was refused, because a run that went on from it would lose earlier changes."""

    @classmethod
    def after(cls, what_the_job_did: str) -> Self:
        return cls(
            f"the job {what_the_job_did}, so it cannot save a checkpoint. Only a job that is done "
            "commits, and a run that went on from the checkpoint would lose those changes. Keep "
            "them in the checkpoint, and apply them at the end of the job."
        )

    @classmethod
    def in_transaction(cls) -> Self:
        return cls(
            "the job cannot save a checkpoint inside its transaction. That commits only once, and "
            "a run that went on from the checkpoint would lose the writes that were rolled back. "
            "Save checkpoints before `job.transaction`. A Django task that does so needs "
            "`@transaction.non_atomic_requests`."
        )


def reply_to_error(error: BaseException) -> Reply:
    if isinstance(error, Outcome):
        return failure(error._name, error) | {"after": as_written(error.after)}
    return failure("retry", "".join(traceback.format_exception(error)))
