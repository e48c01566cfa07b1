"""What the jobs of the tests of stops and checkpoints do, in a thread and as a coroutine.

`run` and `run_async` take the name of a function below, and a name for the job's notes.
"""

import asyncio
import os
import threading
import time
from contextlib import contextmanager, suppress

import leasehold

POLL = 0.02
go = threading.Event()


def note(name, text):
    with open(f"{name}.notes", "a") as file:
        file.write(f"{text}\n")


def watch_for_go():
    """Hundreds of jobs wait for this file, and one thread looks for it."""
    while not os.path.exists("go"):
        time.sleep(POLL)
    go.set()


threading.Thread(target=watch_for_go, daemon=True).start()


@contextmanager
def noted(name):
    job = leasehold.current()
    note("started", f"{name} {job.attempt if job else 0} {os.getpid()}")
    try:
        yield
    finally:
        note("ended", f"{name} {job.stop_reason}")


def run(deed, name):
    with noted(name):
        return globals()[deed](name)


async def run_async(deed, name):
    with noted(name):
        return await globals()[f"{deed}_async"](name)


def returns(name):
    return name


async def returns_async(name):
    return name


def waits(name):
    go.wait()


async def waits_async(name):
    while not go.is_set():
        await asyncio.sleep(0.2)


def obeys(name):
    while True:
        with suppress(Exception):
            leasehold.current().report_progress(note=name)
        time.sleep(POLL)


async def obeys_async(name):
    await asyncio.Event().wait()


def hangs(name):
    while True:
        with suppress(BaseException):
            obeys(name)
        time.sleep(POLL)


async def hangs_async(name):
    while True:
        with suppress(asyncio.CancelledError):
            await obeys_async(name)


def returns_when_stopped(name):
    while leasehold.current().stop_reason is None:
        time.sleep(POLL)
    return name


async def returns_when_stopped_async(name):
    with suppress(asyncio.CancelledError):
        await obeys_async(name)
    return name


async def leaves_a_thread_async(name):
    await asyncio.to_thread(hangs, name)


async def blocks_the_loop_async(name):
    hangs(name)


def export_steps(name):
    """Writes rows until the drain, and then ten more in its next run."""
    job = leasehold.current()
    row = first = job.checkpoint or 0
    while not first or row < first + 10:
        note(name, row)
        row += 1
        if job.is_draining:
            raise leasehold.Defer(0, checkpoint=row)
        job.save_checkpoint(row)
        job.report_progress(row, 1_000_000, name)
        yield


def exports(name):
    for _ in export_steps(name):
        time.sleep(POLL)
    return "exported"


async def exports_async(name):
    for _ in export_steps(name):
        await asyncio.sleep(POLL)
    return "exported"


def counts_by_checkpoint(name):
    while (leasehold.current().checkpoint or 0) < 3:
        job = leasehold.current()
        job.save_checkpoint((job.checkpoint or 0) + 1)
        job.report_progress(job.checkpoint, 3)
        note(name, f"{job.checkpoint} {job.is_draining} {job.stop_reason}")


def retries_with_a_checkpoint(name):
    if (checkpoint := leasehold.current().checkpoint) is None:
        raise leasehold.Retry("busy", after=0, checkpoint={"page": 2})
    note(name, checkpoint)


def defers_after_a_change(name):
    leasehold.current().state[name] = 1
    raise leasehold.Defer(0)
