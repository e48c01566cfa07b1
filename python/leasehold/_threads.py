"""Threads whose failure ends the process."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn


def exit_now(code: int) -> NoReturn:
    """Ends the process from any thread, whatever the others are doing."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def exit_on_error(work: Callable[[], None]) -> None:
    """For a thread, as the daemon waits for that thread's job for as long as the process lives."""
    try:
        work()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        exit_now(1)


def start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=exit_on_error, args=(work,), daemon=True)
    thread.start()
    return thread


def in_threads(count: int, work: Callable[[], None]) -> None:
    """Runs `work` in so many threads, this one included, until all have returned."""
    others = [start_thread(work) for _ in range(count - 1)]
    work()
    for thread in others:
        thread.join()
