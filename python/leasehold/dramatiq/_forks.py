"""Runs each fork function, such as Prometheus's server, in a process of its own.

Each is a new interpreter, as it is not safe to fork a process that has threads.
"""

import argparse
import fcntl
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dramatiq import Broker
from dramatiq.cli import import_object

from leasehold._role import own_role
from leasehold.dramatiq._options import parse_options, set_up_process


@contextmanager
def running_forks(broker: Broker, options: argparse.Namespace) -> Iterator[None]:
    """`dramatiq` starts each function once for all its processes, so only the first child does."""
    is_first_child = own_role().child_index == 0
    functions = [*options.forks, *_forks_of_middleware(broker)] if is_first_child else []
    processes = [
        subprocess.Popen([sys.executable, "-m", __name__, function, *sys.argv[1:]])
        for function in functions
    ]
    try:
        yield
    finally:
        # The daemon kills any that outlives this process.
        for process in processes:
            process.terminate()


def _forks_of_middleware(broker: Broker) -> list[str]:
    forks = (fork for middleware in broker.middleware for fork in middleware.forks)
    return [f"{fork.__module__}:{fork.__name__}" for fork in forks]


def _run(path: str, *words: str) -> None:
    set_up_process(parse_options(list(words)))
    _, function = import_object(path)  # type: ignore[no-untyped-call]
    # An exception lets the function's `finally` blocks run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A child that has a stuck job runs on beside its replacement. Its fork may hold a port, so the
    # replacement's fork waits until that one has ended.
    with Path(tempfile.gettempdir(), f"leasehold-{own_role().node_name}-{path}").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sys.exit(function())


if __name__ == "__main__":
    _run(*sys.argv[1:])
