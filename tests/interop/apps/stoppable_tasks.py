"""The jobs of `stoppable` as Celery tasks."""

import os
import time

import stoppable
from celery import bootsteps, signals
from tasks import app

run = stoppable.run_async if os.environ.get("APP_IS_ASYNC") else stoppable.run
# Celery must retry neither a `Defer` nor a task that leasehold has stopped.
for name in ("work", "brief"):
    app.task(name=name, autoretry_for=[Exception], default_retry_delay=0)(run)


def set_up(*_, **__):
    stoppable.note("set-up", os.getpid())


class SetUp(bootsteps.StartStopStep):
    start = set_up


if os.environ.get("APP_HOOK") == "worker_ready":
    signals.worker_ready.connect(set_up)
elif os.environ.get("APP_HOOK") == "bootstep":
    app.steps["worker"].add(SetUp)


@app.task(name="updates", bind=True)
def updates(self, meta):
    while True:
        self.update_state(state="COPYING", meta=meta)
        time.sleep(stoppable.POLL)
