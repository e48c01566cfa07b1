"""Plain functions as handlers."""

from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from leasehold._batch import Batch
from leasehold._channel import Channel, in_threads
from leasehold._job import Job, done
from leasehold._outcomes import Outcome, failure, reply_to_error
from leasehold._outputs import Reply

if TYPE_CHECKING:
    import asyncio

Function = Callable[[Any], object]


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
            given = [each.payload for each in job.jobs] if isinstance(job, Batch) else job.payload
            return done(job, self._call(function, given))
        except Outcome as outcome:
            return reply_to_error(outcome)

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
