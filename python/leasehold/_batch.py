"""A call for several jobs, as a job with `batch` in its config gets."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

from leasehold._claim import Claim
from leasehold._durations import Duration
from leasehold._job import Job
from leasehold._outcomes import Outcome, reply_to_error
from leasehold._outputs import Outputs
from leasehold._stops import StopReason

_NO_CHECKPOINT = "a job with `batch` cannot have a checkpoint"
_JOBS = '"jobs":['
_decoder = json.JSONDecoder()


class _BatchDocument(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise AttributeError(f"a batch has no {name}; each of its `jobs` has")


class _Member(Job):
    """A job in a batch, whose state is the batch's."""

    __slots__ = ("_batch",)

    def __init__(self, line: str, document: dict[str, Any], batch: Job) -> None:
        super().__init__(line, document)
        self._batch = batch

    @property
    def state(self) -> dict[str, Any]:
        return self._batch.state

    def expire(self, key: str, after: Duration) -> None:
        self._batch.expire(key, after)

    def save_checkpoint(self, value: object) -> None:
        raise TypeError(_NO_CHECKPOINT)

    def report_progress(
        self, done: float | None = None, total: float | None = None, note: str | None = None
    ) -> None:
        self._batch.report_progress(done, total, note)

    @property
    def is_draining(self) -> bool:
        return self._batch.is_draining

    @property
    def stop_reason(self) -> StopReason | None:
        return self._batch.stop_reason

    def then(self, job: str, payload: object = None, *, id: str | None = None) -> None:
        raise TypeError("a batch has one `then` for all its follow-ups; use current().then")

    def _required_claim(self) -> Claim:
        raise TypeError("a batch has one transaction for all its jobs; use current().transaction")


class _BatchOutputs(Outputs):
    """A batch's own messages, and those that each of its jobs has added."""

    __slots__ = ("_of_jobs",)

    def __init__(self, of_jobs: list[Outputs]) -> None:
        super().__init__()
        self._of_jobs = of_jobs

    def as_fields(self, result: object) -> dict[str, Any]:
        """`result` has an entry for each job. A job whose entry is an exception sends nothing."""
        if not isinstance(result, list | tuple | None):
            raise TypeError("a batch's result is None, or a list with an entry for each job")
        failed = {at: it for at, it in enumerate(result or ()) if isinstance(it, BaseException)}
        if any(isinstance(it, Outcome) and it.checkpoint is not None for it in failed.values()):
            raise TypeError(_NO_CHECKPOINT)
        done = [self, *(outputs for at, outputs in enumerate(self._of_jobs) if at not in failed)]
        merged = Outputs()
        merged.follow_ups = [each for outputs in done for each in outputs.follow_ups]
        merged.published = [each for outputs in done for each in outputs.published]
        merged.then = self.then
        fields = merged.as_fields(None)
        if result is not None:
            fields["results"] = [None if at in failed else it for at, it in enumerate(result)]
            fields["failed"] = [{"index": at, **reply_to_error(it)} for at, it in failed.items()]
        return fields

    def clear(self) -> None:
        super().clear()
        for outputs in self._of_jobs:
            outputs.clear()

    def save(self) -> Callable[[], None]:
        restores = [super().save(), *(outputs.save() for outputs in self._of_jobs)]

        def restore_all() -> None:
            for restore in restores:
                restore()

        return restore_all


class Batch(Job):
    """It has the `keys`, `state` and highest `fence` of all its `jobs`."""

    __slots__ = ("_jobs",)

    def __init__(self, line: str) -> None:
        # Each job keeps its own part of the line, from which its `body` has every digit.
        self._jobs: list[Job] = []
        start = first = line.index(_JOBS) + len(_JOBS)
        while line[start - 1] != "]":
            document, end = _decoder.raw_decode(line, start)
            self._jobs.append(_Member(line[start:end], document, self))
            start = end + 1
        document = _BatchDocument(json.loads(line[:first] + line[start - 1 :]))
        super().__init__(line, document, _BatchOutputs([job._outputs for job in self._jobs]))

    @property
    def jobs(self) -> list[Job]:
        return self._jobs

    def __repr__(self) -> str:
        return f"<leasehold batch of {len(self._jobs)} {self.name}>"


def read_call(line: str) -> Job:
    # A job's name has no comma, so the second one ends it.
    is_batch = line.startswith(_JOBS, line.find(",", line.find(",") + 1) + 1)
    return Batch(line) if is_batch else Job(line)
