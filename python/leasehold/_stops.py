"""Answers the daemon's stop notices, in a process that runs several jobs at once.

A reply tells the daemon that a job's code has ended, and the daemon then frees the job's keys. So
a notice is answered with a reply only for a job that has not begun, and now never will. For any
other job the answer is `stopping`, and the job writes its own reply when it ends.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

StopReason = Literal["timeout", "cancel", "lease", "drain"]
# This interrupts a job's code, and then calls its argument. The reader of stdin calls it for each
# notice, so it must not block.
Interrupt = Callable[[Callable[[], None]], None]


class Stopped(BaseException):
    """Ends a job that the daemon has stopped. `except Exception` does not catch it."""


class Stop:
    """Whether one job has been stopped, and how to interrupt it."""

    __slots__ = ("has_begun", "interrupt", "reason")

    def __init__(self) -> None:
        self.reason: StopReason | None = None
        self.has_begun = False
        self.interrupt: Interrupt | None = None

    def raise_if_stopped(self) -> None:
        if self.reason is not None:
            raise Stopped(self.reason)

    @contextmanager
    def interrupting_with(self, interrupt: Interrupt) -> Iterator[None]:
        # A notice sets the reason and then reads `interrupt`. This does the reverse, so at least
        # one of the two sees the other.
        outer, self.interrupt = self.interrupt, interrupt
        try:
            self.raise_if_stopped()
            yield
        finally:
            self.interrupt = outer


class Stops:
    """The `Stop` of each job that has been read and has no reply yet, by the job's `seq`."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send = send
        self._by_seq: dict[int, Stop] = {}
        self._lock = threading.Lock()

    def add(self, seq: int) -> Stop:
        stop = self._by_seq[seq] = Stop()
        return stop

    def begin(self, stop: Stop) -> bool:
        """Returns False for a job that was stopped while it waited, and so has its reply."""
        with self._lock:
            stop.has_begun = stop.reason is None
            return stop.has_begun

    def remove(self, seq: int) -> None:
        """Call this before the job's reply is written, so that no `stopping` follows the reply."""
        with self._lock:
            self._by_seq.pop(seq, None)

    def on_notice(self, seq: int, reason: StopReason) -> None:
        with self._lock:
            if (stop := self._by_seq.get(seq)) is None:
                return
            stop.reason = stop.reason or reason
            if not stop.has_begun:
                del self._by_seq[seq]
                error = "it had not begun, as it was waiting in the handler's process"
                self._send(f'{{"seq":{seq},"outcome":"retry","error":"{error}"}}\n')
                return
        if (interrupt := stop.interrupt) is None:
            self._say_stopping(seq)
        else:
            interrupt(partial(self._say_stopping, seq))

    def _say_stopping(self, seq: int) -> None:
        with self._lock:
            if seq in self._by_seq:
                self._send(f'{{"seq":{seq},"stopping":true}}\n')
