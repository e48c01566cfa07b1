"""The lines that the daemon writes to this process's stdin."""

import io
import os
import select
import threading
from collections import deque
from typing import Any


class _CooperativeFile(io.FileIO):
    """Waits for input with `select`, in which gevent and eventlet let other greenlets run."""

    def readinto(self, buffer: Any) -> int | None:
        select.select([self], [], [])
        return super().readinto(buffer)


class Input:
    def __init__(self, descriptor: int, *, is_cooperative: bool) -> None:
        self._file = io.BufferedReader(
            (_CooperativeFile if is_cooperative else io.FileIO)(descriptor)
        )
        self._looked_at: deque[bytes] = deque()
        self._reading = threading.Lock()
        self._pid = os.getpid()

    def next_line(self) -> str:
        """Waits for a line. It is empty once stdin has closed."""
        with self._reading:
            return (
                self._looked_at.popleft() if self._looked_at else self._file.readline()
            ).decode()

    def look_ahead(self) -> list[bytes]:
        """The lines that have arrived since the last look. `next_line` will still give them."""
        # A process that a job has forked would take the lines away from its parent.
        if os.getpid() != self._pid or not self._reading.acquire(blocking=False):
            return []
        try:
            os.set_blocking(self._file.fileno(), False)
            try:
                arrived = self._file.read() or b""
            finally:
                os.set_blocking(self._file.fileno(), True)
            if arrived and not arrived.endswith(b"\n"):
                # The daemon is in the middle of writing this line.
                arrived += self._file.readline()
            lines = io.BytesIO(arrived).readlines()
            self._looked_at += lines
            return lines
        finally:
            self._reading.release()
