"""Plain functions as handlers."""

import traceback
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, ClassVar

from leasehold._batch import Batch, batch_done
from leasehold._channel import Channel, failure, in_threads
from leasehold._job import Duration, Job, Reply, as_written, done

if TYPE_CHECKING:
    import asyncio

Function = Callable[[Any], object]


class _Outcome(Exception):
    _name: ClassVar[str]
    after: Duration | None = None


class Retry(_Outcome):
    """Spends an attempt, as any exception does. The next one starts no sooner than `after`."""

    _name = "retry"

    def __init__(self, error: str = "", *, after: Duration | None = None) -> None:
        super().__init__(error)
        self.after = after


class Reject(_Outcome):
    """Sends the job to the dead letters at once."""

    _name = "reject"


class Defer(_Outcome):
    """Runs the job again after a while, and spends no attempt."""

    _name = "defer"

    def __init__(self, after: Duration) -> None:
        super().__init__()
        self.after = after


class Unavailable(_Outcome):
    """What the job depends on is down: its kind backs off, and no attempt is spent."""

    _name = "unavailable"


def _of_error(error: BaseException) -> Reply:
    if isinstance(error, _Outcome):
        return failure(error._name, error) | {"after": as_written(error.after)}
    return failure("retry", "".join(traceback.format_exception(error)))


def _of_batch(batch: Batch, returned: object) -> Reply:
    if returned is None:
        return batch_done(batch, None, {})
    if not isinstance(returned, list | tuple):
        raise TypeError("a batch's function returns None, or a list with an entry for each job")
    failed = {at: _of_error(it) for at, it in enumerate(returned) if isinstance(it, BaseException)}
    results = [None if at in failed else it for at, it in enumerate(returned)]
    return batch_done(batch, results, failed)


class _Caller:
    """Calls the functions from one thread, which has one event loop for all its jobs."""

    def __init__(self, functions: dict[str, Function], cleanup: ExitStack) -> None:
        self._functions = functions
        self._cleanup = cleanup
        self._loop: asyncio.Runner | None = None

    def handle(self, job: Job) -> Reply:
        if (function := self._functions.get(job.name)) is None:
            known = ", ".join(self._functions)
            return failure("retry", f"serve() has no function for {job.name!r}; it has: {known}")
        try:
            if isinstance(job, Batch):
                return _of_batch(job, self._call(function, [each.payload for each in job.jobs]))
            return done(job, self._call(function, job.payload))
        except _Outcome as outcome:
            return _of_error(outcome)

    def _call(self, function: Function, payload: object) -> object:
        result = function(payload)
        return self._await(result) if isinstance(result, Coroutine) else result

    def _await(self, coroutine: Coroutine[Any, Any, object]) -> object:
        if self._loop is None:
            import asyncio  # It would double the start-up time of a handler that has no use for it.

            self._loop = self._cleanup.enter_context(asyncio.Runner())
        return self._loop.run(coroutine, context=copy_context())


def serve(*functions: Function | dict[str, Function], threads: int = 1) -> None:
    """Runs jobs until the daemon closes stdin.

    A function takes the jobs that have its name, and a dict gives functions by job name. Each is
    called with the payload, may be `async`, and returns the job's result. For `threads` above 1,
    set the handler's `in_flight` to the same number.

    For a job with `batch`, the function is called with a list of payloads. It returns None, or a
    list with each job's result; an exception in that list fails only its job.
    """
    by_job: dict[str, Function] = {}
    for given in functions:
        by_job |= given if isinstance(given, dict) else {given.__name__: given}
    channel = Channel()

    def work() -> None:
        with ExitStack() as cleanup:
            channel.serve(_Caller(by_job, cleanup).handle)

    in_threads(threads, work)
