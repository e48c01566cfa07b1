"""Celery tasks that wait for the test, or for each other."""

import asyncio
import os
import signal
import threading
import time
from pathlib import Path

from celery.exceptions import SoftTimeLimitExceeded
from tasks import app, note

import leasehold

everyone = threading.Barrier(int(os.environ.get("APP_AT_ONCE", "1")))


def wait_for_file(name):
    note("started", name)
    while not Path(name).exists():
        time.sleep(0.01)
    note("ended", name)


@app.task(name="waits")
def waits(name):
    try:
        wait_for_file(name)
    except SoftTimeLimitExceeded:
        return "tidied"
    return name


@app.task(name="deposits")
def deposits(name):
    wait_for_file(name)
    leasehold.current().state[f"account:{name}"] = 1


@app.task(name="dies")
def dies():
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="meets", bind=True)
def meets(self):
    everyone.wait(25)
    return os.getpid(), self.request.id, leasehold.current().headers["id"]


@app.task(name="meets_on_a_loop", bind=True)
async def meets_on_a_loop(self, count):
    loop = asyncio.get_running_loop()
    # This fails unless all that meet are on one loop.
    await vars(loop).setdefault("barrier", asyncio.Barrier(count)).wait()

    async def own_ids():
        return self.request.id, leasehold.current().headers["id"]

    return await asyncio.create_task(own_ids())


@app.task(name="retries_in_order", bind=True)
def retries_in_order(self, key, number):
    if self.request.retries < number % 3:
        raise self.retry(countdown=0)
    note(key, number)
