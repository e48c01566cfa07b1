"""The one clock that times every contender: shared memory in which each job notes its start.

For N jobs the file holds N start times (64-bit nanoseconds of the wall clock), then N one-byte
counts of runs. A job writes only its own slots, so it needs no lock and no system call.
rust/probe is the same in Rust.
"""

import mmap
import time

TIME_BYTES = 8
BYTES_PER_JOB = TIME_BYTES + 1


class Probe:
    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "r+b") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0))
        self.jobs = len(memory) // BYTES_PER_JOB
        self.times = memory[: TIME_BYTES * self.jobs].cast("Q")
        self.runs = memory[TIME_BYTES * self.jobs :]

    def mark(self, n: int) -> None:
        self.times[n] = time.time_ns()
        self.runs[n] += 1

    def started(self) -> int:
        return self.jobs - self.runs.tobytes().count(0)

    def repeated(self) -> int:
        return self.started() - self.runs.tobytes().count(1)
