"""Passes jobs from the reader of stdin to the threads that run them.

The reader runs no job itself, so it sees the daemon's notices while every thread is busy.
"""

import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from leasehold._channel import Channel, Handle
from leasehold._job import Job

# The daemon gives no more jobs to a process in which a stopped job has gone on for 2 seconds.
_STUCK_AFTER = 2.5


class JobQueue:
    def __init__(self, channel: Channel, threads: int) -> None:
        self._channel, self._threads = channel, threads
        # None says that stdin has closed.
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._running: set[Job] = set()

    def put(self, job: Job) -> None:
        self._waiting.put(job)

    def close(self) -> None:
        self._waiting.put(None)

    def serve(self, handle: Handle) -> None:
        """Runs jobs in this thread until the queue is closed. Each of the threads calls it."""
        while (job := self._waiting.get()) is not None:
            self._running.add(job)
            self._channel.run(handle, job)
            self._running.remove(job)
        self.close()

    def take_notice(self, name: str, _value: str) -> None:
        if name == "stop" and self._is_stuck():
            timer = threading.Timer(_STUCK_AFTER, self._defer_waiting_jobs)
            timer.daemon = True
            timer.start()

    def _is_stuck(self) -> bool:
        return sum(job.stop_reason is not None for job in self._running.copy()) == self._threads

    def _defer_waiting_jobs(self) -> None:
        """Behind stopped jobs that do not end, a job would wait until its own timeout."""
        with suppress(Empty):
            while self._is_stuck():
                if (job := self._waiting.get_nowait()) is None:
                    self.close()
                    return
                self._channel.run(lambda _: {"outcome": "defer", "after": 0}, job)
