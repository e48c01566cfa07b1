"""A call for several jobs, as a job with `batch` in its config gets."""

import json
from typing import Any, NoReturn

from leasehold._job import Duration, Job, Reply, done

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

    def then(self, job: str, payload: object = None, *, id: str | None = None) -> None:
        raise TypeError("a batch has one `then` for all its follow-ups; use current().then")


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
        super().__init__(line, _BatchDocument(json.loads(line[:first] + line[start - 1 :])))

    @property
    def jobs(self) -> list[Job]:
        return self._jobs

    def __repr__(self) -> str:
        return f"<leasehold batch of {len(self._jobs)} {self.name}>"


def read_call(line: str) -> Job:
    # A job's name has no comma, so the second one ends it.
    is_batch = line.startswith(_JOBS, line.find(",", line.find(",") + 1) + 1)
    return Batch(line) if is_batch else Job(line)


def batch_done(batch: Batch, results: list[Any] | None, failed: dict[int, Reply]) -> Reply:
    """The reply that commits what the batch has changed, but for the jobs at these indexes."""
    for index, job in enumerate(batch.jobs):
        if index not in failed:
            batch._outputs.follow_ups += job._outputs.follow_ups
            batch._outputs.published += job._outputs.published
    failures = [{"index": index, **failure} for index, failure in failed.items()]
    return done(batch) | {"results": results, "failed": failures}
