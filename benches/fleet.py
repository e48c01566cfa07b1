"""A contender's processes: starting, weighing and stopping them, children included."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil  # type: ignore[import-untyped]

STOP_TIMEOUT = 40


class RunError(Exception):
    """A run that gives no figures."""


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads, to the nanosecond; /proc counts in steps of 10 ms."""
    return time.clock_gettime((~pid << 3) | 2)  # The id that clock_getcpuclockid(3) gives.


def status_bytes(pid: int) -> dict[str, int]:
    """The sizes in /proc/PID/status."""
    sizes = re.findall(r"^(\w+):\s+(\d+) kB$", Path(f"/proc/{pid}/status").read_text(), re.M)
    return {field: 1024 * int(size) for field, size in sizes}


def resident_bytes(pid: int, field: str) -> int:
    """One of those sizes, less shared memory, which is the probe."""
    sizes = status_bytes(pid)
    return sizes[field] - sizes["RssShmem"]


class Fleet:
    """Leaving a `with` block kills what is left of it."""

    def __init__(self, commands: Sequence[list[str]], env: Mapping[str, str], log: Path) -> None:
        self._children: list[psutil.Process] = []
        self.launched_at = time.time_ns()
        with log.open("ab") as output:
            self._roots = [
                subprocess.Popen(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                for command in commands
            ]

    def find_children(self) -> None:
        """Call it once they have all started; it is too slow to repeat while a run is timed."""
        self._children = [
            child for root in self._roots for child in psutil.Process(root.pid).children(True)
        ]

    def cpu(self) -> float:
        return sum(map(cpu_seconds, self._pids()))

    def memory(self) -> int:
        return sum(resident_bytes(pid, "VmRSS") for pid in self._pids())

    def own_memory(self) -> int:
        """The most that any one process holds now and cannot share, which leaves out its code."""
        return max(status_bytes(pid)["RssAnon"] for pid in self._pids())

    def peaks(self) -> list[int]:
        """The most memory that each process has held."""
        return [resident_bytes(pid, "VmHWM") for pid in self._pids()]

    def only_child(self) -> psutil.Process:
        if len(self._children) != 1:
            raise RunError(f"there are {len(self._children)} children, not one")
        return self._children[0]

    def check(self) -> None:
        for root in self._roots:
            if root.poll() is not None:
                raise RunError(f"a worker exited with code {root.returncode}")

    def signal(self, number: int) -> None:
        for root in self._roots:
            root.send_signal(number)

    def stop(self) -> None:
        self.check()
        for root in self._roots:
            root.terminate()
        for root in self._roots:
            root.wait(STOP_TIMEOUT)

    def _pids(self) -> list[int]:
        self.check()
        return [root.pid for root in self._roots] + [child.pid for child in self._children]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for root in self._roots:
            if root.poll() is None:
                os.killpg(root.pid, signal.SIGKILL)
                root.wait()
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
