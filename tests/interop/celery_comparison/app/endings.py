"""A task for each way to end, and the tasks that are linked to them."""

import os
import re
import signal
import sys
import time
from pathlib import Path

from celery import Task
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request

from celery_comparison.app.main import app
from celery_comparison.app.notes import LONGEST_WAIT, count, note, wait_until


class Noted(Task):
    def before_start(self, task_id, args, kwargs):
        note("run", "start", task_id)
        # A try is sent before the last one has stored RETRY, which must not replace its result.
        wait_until(lambda: count("hook", "on_retry", task_id) >= self.request.retries)

    def on_success(self, result, task_id, args, kwargs):
        note("hook", "on_success", task_id)

    def on_retry(self, error, task_id, args, kwargs, info):
        note("hook", "on_retry", task_id)

    def on_failure(self, error, task_id, args, kwargs, info):
        note("hook", "on_failure", task_id)

    def after_return(self, state, result, task_id, args, kwargs, info):
        note("hook", "after_return", task_id)

    def hold(self):
        """Returns once the test has made a file that is named after the task's id."""
        note("run", "holding", self.request.id)
        wait_until(Path(self.request.id).exists)

    def is_first_run(self):
        return count("run", "start", self.request.id) == 1


class NotedRequest(Request):
    def on_accepted(self, *args, **kwargs):
        note("request", "on_accepted", self.id)
        return super().on_accepted(*args, **kwargs)

    def on_success(self, *args, **kwargs):
        note("request", "on_success", self.id)
        return super().on_success(*args, **kwargs)

    def on_retry(self, *args, **kwargs):
        note("request", "on_retry", self.id)
        return super().on_retry(*args, **kwargs)

    def on_failure(self, *args, **kwargs):
        note("request", "on_failure", self.id)
        return super().on_failure(*args, **kwargs)

    def on_timeout(self, soft, timeout):
        note("request", f"on_timeout(soft={soft})", self.id)
        return super().on_timeout(soft, timeout)


def task(**options):
    return lambda run: app.task(run, name=run.__name__, base=Noted, bind=True, **options)


@task()
def returns(self, value="result"):
    return value


@task()
def raises(self):
    raise ValueError("on purpose")


@task(throws=(KeyError,))
def throws(self):
    raise KeyError("expected")


@task()
def retries_once(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.retries


@task(max_retries=1)
def retries_too_often(self):
    raise self.retry(countdown=0)


@task(autoretry_for=(ValueError,), max_retries=1, default_retry_delay=0.1)
def autoretries(self):
    raise ValueError("on purpose")


@task()
def ignores(self):
    raise Ignore


@task(acks_late=True)
def rejects(self, requeue):
    if self.is_first_run():
        raise Reject("on purpose", requeue=requeue)
    return "second run"


@task()
def replaces(self):
    return self.replace(returns.s("replacement"))


@task()
def returns_an_object(self):
    return object()


@task(on_failure=lambda *_: 1 / 0)
def has_a_broken_hook(self):
    raise ValueError("on purpose")


@task()
def calls_sys_exit(self):
    self.hold()
    sys.exit(3)


@task()
def calls_os_exit(self):
    self.hold()
    os._exit(3)


@task()
def is_killed(self):
    self.hold()
    os.kill(os.getpid(), signal.SIGKILL)


@task(default_retry_delay=0)
def dies_once(self):
    if self.is_first_run():
        self.hold()
        os._exit(3)
    return {"retries": self.request.retries}


@task()
def sleeps(self):
    time.sleep(LONGEST_WAIT)


@task(time_limit=1)
def sleeps_once(self):
    if self.is_first_run():
        time.sleep(LONGEST_WAIT)
    return "second run"


@task(soft_time_limit=0.5)
def has_a_soft_limit(self):
    time.sleep(LONGEST_WAIT)


@task(time_limit=1)
def has_a_hard_limit(self):
    time.sleep(LONGEST_WAIT)


@task(time_limit=1)
def matches_slowly(self):
    """Holds the interpreter's lock for about a minute."""
    re.match(r"(a+)+$", "a" * 30 + "b")


@task()
def outlasts_the_soft_limit(self):
    try:
        time.sleep(LONGEST_WAIT)
    except SoftTimeLimitExceeded:
        time.sleep(LONGEST_WAIT)


@task()
def holds(self):
    try:
        self.hold()
    except SoftTimeLimitExceeded:
        # The worker is storing REVOKED at this moment, and the two states must not race.
        wait_until(lambda: count("signal", "task_revoked", self.request.id))
        raise


@task(Request=NotedRequest)
def has_its_own_request(self, does):
    """Runs the body of another task as its own."""
    return app.tasks[does].run.__func__(self)


@app.task(name="follows")
def follows(result, after):
    note("link", f"next step with {result!r}", after)


@app.task(name="on_error")
def on_error(request, error, traceback, after):
    note("link", f"error link with {type(error).__name__}", after)
