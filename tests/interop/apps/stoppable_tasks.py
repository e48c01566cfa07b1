"""The jobs of `stoppable` as Celery tasks."""

import os
import time

import stoppable
from tasks import app

run = stoppable.run_async if os.environ.get("APP_IS_ASYNC") else stoppable.run
# Celery must retry neither a `Defer` nor a task that leasehold has stopped.
for name in ("work", "brief"):
    app.task(name=name, autoretry_for=[Exception], default_retry_delay=0)(run)


@app.task(name="updates", bind=True)
def updates(self, meta):
    while True:
        self.update_state(state="COPYING", meta=meta)
        time.sleep(stoppable.POLL)
