"""A Celery app. Only `deposit` knows of leasehold."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from celery import Celery, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

import leasehold

print("importing the app")
QUEUE = os.environ["APP_QUEUE"]
app = Celery(broker=os.environ["APP_BROKER"], backend=os.environ["APP_REDIS"])
app.conf.update(
    result_backend_transport_options={"global_keyprefix": os.environ["APP_PREFIX"]},
    task_default_queue=QUEUE,
    task_routes={"tasks.mail": {"queue": f"{QUEUE}-mail"}},
    worker_concurrency=2,
    worker_enable_remote_control=False,
)
app.conf.update(json.loads(os.environ.get("APP_SETTINGS", "{}")))


def note(name, text):
    with open(f"{name}.notes", "a") as file:
        file.write(f"{text}\n")


for name in os.environ.get("APP_SIGNALS", "").split():
    getattr(signals, name).connect(lambda name=name, **_: note("signals", name), weak=False)


@app.task
def add(a, b):
    return a + b


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def shown(*args, **kwargs):
    return repr((args, kwargs))


@app.task(bind=True)
def own_request(self):
    return {name: repr(value) for name, value in vars(self.request).items()}


@app.task
def now():
    return time.time()


@app.task(bind=True)
def mail(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.delivery_info["routing_key"]


@app.task(rate_limit="30/m", time_limit=3600)
def report():
    pass


@app.task
def record(*values, to):
    note(to, values[-1] if values else "")


@app.task
def on_error(request, error, traceback):
    note("errors", f"{request.id} {error}")


@app.task
def fail(why):
    raise ValueError(why)


@app.task(bind=True)
def retries_twice(self, countdown=0.2):
    if self.request.retries < 2:
        raise self.retry(countdown=countdown)
    return self.request.retries


@app.task(bind=True)
def retries_on(self, queue):
    raise self.retry(queue=queue, countdown=0)


@app.task
def notes_an_outage_later():
    """By default, Celery gives up on a message in less than this time."""
    threading.Timer(3, note, ("outage", "long enough")).start()
    return 7


@app.task(autoretry_for=[KeyError], max_retries=2, default_retry_delay=0.1)
def never_works():
    note("never_works", "ran")
    raise KeyError("still missing")


@app.task(bind=True)
def counts_down(self, left):
    return self.replace(counts_down.s(left - 1)) if left else "lift-off"


@app.task
def ignores():
    raise Ignore


@app.task(bind=True, acks_late=True)
def requeues_once(self):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("not yet", requeue=True)
    return "second time"


class RejectsItsSuccess(app.Task):
    def on_success(self, *_):
        raise Reject("on second thoughts", requeue=False)


@app.task(base=RejectsItsSuccess, acks_late=True)
def regrets():
    note("regrets", "ran")


@app.task
def noisy():
    print('{"seq": 1, "outcome": "reject"} from print', end="")
    os.write(1, b"from the descriptor\n")
    subprocess.run(["sh", "-c", "cat; echo from a subprocess"], check=True)
    print()
    return sys.stdin.read()


@app.task(soft_time_limit=0.2)
def tidies_up():
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        return "tidied"


@app.task
def hangs():
    while True:
        time.sleep(60)


@app.task
def crashes_once():
    if not Path("crashed").exists():
        Path("crashed").touch()
        os._exit(9)
    return "survived"


@app.task(bind=True)
def deposit(self, account, amount, tries=0):
    job = leasehold.current()
    [key] = job.keys.write
    job.state[key] = (job.state[key] or 0) + amount
    if self.request.retries < tries:
        raise self.retry(countdown=0)
    return {"key": key, "fence": job.fence}


@app.task
def sends_follow_ups():
    job = leasehold.current()
    job.enqueue("shown", {"by": "name"}, id="by-job")
    job.enqueue(add.s(1, 2) | shown.s().set(task_id="by-signature"))
