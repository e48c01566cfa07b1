"""Plain and `async` functions as handlers."""

from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from leasehold._async_functions import is_async, is_or_wraps_async
from leasehold._batch import Batch
from leasehold._channel import Channel, Handle
from leasehold._job import Job, done_unless_stopped, reply_to_outcome
from leasehold._job_queue import JobQueue
from leasehold._outcomes import Outcome, failure
from leasehold._outputs import Reply
from leasehold._role import own_role
from leasehold._threads import in_threads, start_thread

if TYPE_CHECKING:
    import asyncio

    from leasehold._loop_jobs import LoopJobs

Function = Callable[[Any], Any]


def serve(*functions: Function | dict[str, Function], threads: int = 1) -> None:
    """Runs jobs until the daemon closes stdin.

    A function takes the jobs that have its name, and a dict gives functions by job name. Each is
    called with the payload, may be `async`, and returns the job's result.

    Plain functions run in `threads` threads, of which the caller's is one. The `async` ones share
    one event loop, on which as many run at once as the handler's `in_flight` allows. But if
    `in_flight` is no more than `threads`, each job has a thread to itself, with that thread's loop.

    For a job with `batch`, the function is called with a list of payloads. It returns None, or a
    list with each job's result; an exception in that list fails only its job.
    """
    if threads < 1:
        raise ValueError(f"serve() needs at least one thread, and was given threads={threads}")
    by_job: dict[str, Function] = {}
    for given in functions:
        by_job |= given if isinstance(given, dict) else {given.__name__: given}
    channel = Channel()
    has_thread_for_each_job = own_role().in_flight <= threads
    if all(map(is_async, by_job.values())) and (threads == 1 or not has_thread_for_each_job):
        _serve_on_loop(channel, by_job)
    elif any(map(is_or_wraps_async, by_job.values())) and not has_thread_for_each_job:
        _serve_on_loop_and_in_threads(channel, by_job, threads)
    elif threads > 1:
        _serve_in_threads(channel, by_job, threads, None)
    else:
        _call_functions(channel.serve, by_job, None)


def _serve_on_loop(channel: Channel, functions: dict[str, Function]) -> None:
    """The loop gets the caller's thread, to which the program's own objects may be tied."""
    loop = _new_loop_jobs(channel)

    def take_job(job: Job) -> None:
        if job.name in functions:
            loop.start(job, lambda: functions[job.name](_argument(job)))
        else:
            channel.reply(job, _no_function(job, functions))

    def read() -> None:
        channel.read(take_job)
        loop.close()

    channel.ask_for_notices(stop=True)
    start_thread(read)
    loop.run()


def _serve_on_loop_and_in_threads(
    channel: Channel, functions: dict[str, Function], threads: int
) -> None:
    """The plain functions get the caller's thread, so the loop needs another."""
    loop = _new_loop_jobs(channel)
    thread_of_loop = start_thread(loop.run)
    _serve_in_threads(channel, functions, threads, loop)
    loop.close()
    thread_of_loop.join()


def _serve_in_threads(
    channel: Channel, functions: dict[str, Function], threads: int, loop: "LoopJobs | None"
) -> None:
    queue = JobQueue(channel, threads)
    async_jobs = {name for name, function in functions.items() if is_async(function)}

    def take_job(job: Job) -> None:
        if loop is not None and job.name in async_jobs:
            loop.start(job, lambda: functions[job.name](_argument(job)))
        else:
            queue.put(job)

    def read() -> None:
        channel.read(take_job, queue.take_notice)
        queue.close()

    channel.ask_for_notices(stop=True)
    start_thread(read)
    in_threads(threads, lambda: _call_functions(queue.serve, functions, loop))


def _new_loop_jobs(channel: Channel) -> "LoopJobs":
    from leasehold._loop_jobs import LoopJobs  # This imports asyncio, which is slow.

    return LoopJobs(channel)


def _call_functions(
    serve_jobs: Callable[[Handle], None], functions: dict[str, Function], loop: "LoopJobs | None"
) -> None:
    with ExitStack() as cleanup:
        serve_jobs(_Caller(functions, loop, cleanup).handle)


class _Caller:
    """Calls the functions from one thread.

    A coroutine that one of them returns goes to the shared loop, or else to this thread's own.
    """

    def __init__(
        self, functions: dict[str, Function], shared_loop: "LoopJobs | None", cleanup: ExitStack
    ) -> None:
        self._functions, self._shared_loop, self._cleanup = functions, shared_loop, cleanup
        self._own_loop: asyncio.Runner | None = None

    def handle(self, job: Job) -> Reply | None:
        if (function := self._functions.get(job.name)) is None:
            return _no_function(job, self._functions)
        try:
            result = function(_argument(job))
            if isinstance(result, Coroutine):
                if self._shared_loop is not None:
                    self._shared_loop.take_over(job, result)
                    return None
                result = self._await(result)
            return done_unless_stopped(job, result)
        except Outcome as outcome:
            return reply_to_outcome(job, outcome)

    def _await(self, coroutine: Coroutine[Any, Any, object]) -> object:
        from leasehold import _coroutines  # This imports asyncio, which is slow.

        if self._own_loop is None:
            runner = _coroutines.runner_for_this_thread(_coroutines.new_loop())
            self._own_loop = self._cleanup.enter_context(runner)
        stoppable = _coroutines.await_unless_stopped(coroutine)
        return self._own_loop.run(stoppable, context=copy_context())


def _argument(job: Job) -> object:
    return [each.payload for each in job.jobs] if isinstance(job, Batch) else job.payload


def _no_function(job: Job, functions: dict[str, Function]) -> Reply:
    known = ", ".join(functions)
    return failure("retry", f"serve() has no function for {job.name!r}; it has: {known}")
