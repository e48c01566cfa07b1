"""The one event loop on which `serve` runs many jobs, each as a task."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

from leasehold._channel import Channel
from leasehold._coroutines import await_unless_stopped, new_loop, runner_for_this_thread
from leasehold._job import Job, done_unless_stopped, reply_to_outcome, running
from leasehold._outcomes import Outcome, failure

MakeCoroutine = Callable[[], Coroutine[Any, Any, object]]


class LoopJobs:
    """One thread calls `run`, and any thread may call the other methods."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._loop = channel, new_loop()
        # Each job starts with the context variables that the program had set before `serve`.
        self._context = copy_context()
        # The loop itself holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = asyncio.Event()

    def run(self) -> None:
        """Returns after `close`, once all jobs have ended."""
        with runner_for_this_thread(self._loop) as runner:
            runner.run(self._wait_for_the_end())

    def start(self, job: Job, make_coroutine: MakeCoroutine) -> None:
        self._spawn(self._begin(job, make_coroutine), self._context.copy())

    def take_over(self, job: Job, coroutine: Coroutine[Any, Any, object]) -> None:
        """Finishes a job that has begun in this thread, where its function returned a coroutine."""
        self._spawn(self._finish(job, lambda: coroutine), copy_context())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)

    def _spawn(self, work: Coroutine[Any, Any, None], context: Context) -> None:
        def create_task() -> None:
            task = self._loop.create_task(work, context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(create_task)

    async def _begin(self, job: Job, make_coroutine: MakeCoroutine) -> None:
        if self._channel.begin(job):
            running.set(job)
            await self._finish(job, make_coroutine)

    async def _finish(self, job: Job, make_coroutine: MakeCoroutine) -> None:
        try:
            try:
                reply = done_unless_stopped(job, await await_unless_stopped(make_coroutine()))
            except Outcome as outcome:
                reply = reply_to_outcome(job, outcome)
        except (SystemExit, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            reply = failure("retry", traceback.format_exc())
        self._channel.reply(job, reply)

    async def _wait_for_the_end(self) -> None:
        await self._closed.wait()
        await asyncio.gather(*self._tasks)
