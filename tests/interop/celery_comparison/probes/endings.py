"""Each way in which a task can end, alone and with other tasks that depend on it."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from celery import VERSION, chain, chord, states

PAST = "2020-01-01T00:00:00+00:00"
PLACES = "alone", "in a chain", "in a chord", "with an error link"


@dataclass
class Ending:
    task: str
    # The event or the signal that comes last.
    last: str
    args: tuple = ()
    options: dict = field(default_factory=dict)
    is_a_hard_limit: bool = False
    # These are given the worker and the task's signature, before and after it is sent.
    before: Callable = lambda worker, task: None
    after: Callable = lambda worker, task: None


def revoke(worker, task):
    worker.command("revoke", task_id=task.id)


def stamp(worker, task):
    task.stamp(batch=task.id)


def stamp_and_revoke(worker, task):
    stamp(worker, task)
    worker.command("revoke_by_stamped_headers", headers={"batch": task.id})


def terminate(signal, worker, task):
    wait_until_holding(worker, task.id)
    worker.command("revoke", task_id=task.id, terminate=True, signal=signal)


def terminate_by_stamp(worker, task):
    wait_until_holding(worker, task.id)
    worker.command("revoke_by_stamped_headers", headers={"batch": task.id}, terminate=True)


def let_die(worker, task_id):
    """Celery gives a task to another process if the first dies before it is known to have it."""
    wait_until_holding(worker, task_id)
    worker.release(task_id)


def hard_limit(task, **options):
    return Ending(task, "task-failed", options=options, is_a_hard_limit=True)


def death(task):
    return Ending(task, "task-failed", after=lambda worker, task: let_die(worker, task.id))


def wait_until_holding(worker, task_id):
    worker.wait(lambda: "holding" in worker.record.names("run", task_id))
    worker.wait(lambda: "task-started" in worker.record.event_types(task_id))


IN_THE_TASK = {
    "return": Ending("returns", "task-succeeded"),
    "raise": Ending("raises", "task-failed"),
    "throws": Ending("throws", "task-failed"),
    "retry": Ending("retries_once", "task-succeeded"),
    "max retries": Ending("retries_too_often", "task-failed"),
    "autoretry": Ending("autoretries", "task-failed"),
    "Ignore": Ending("ignores", "task_postrun"),
    "Reject": Ending("rejects", "task-rejected", (False,)),
    "Reject with requeue": Ending("rejects", "task-succeeded", (True,)),
    "replace": Ending("replaces", "task-succeeded"),
    "unserializable result": Ending("returns_an_object", "task-failed"),
}
BEFORE_THE_START = {
    # With the option `expires`, RabbitMQ could drop the message before any worker saw it.
    "expiry": Ending("returns", "task-revoked", options={"headers": {"expires": PAST}}),
    "revoke": Ending("returns", "task-revoked", before=revoke),
    "revoke by stamp": Ending("returns", "task-revoked", before=stamp_and_revoke),
    "unknown task": Ending("is_not_registered", "task-failed"),
}
DEATHS = {
    "sys.exit": death("calls_sys_exit"),
    "os._exit": death("calls_os_exit"),
    "SIGKILL": death("is_killed"),
}
if VERSION < (5, 7):
    # With billiard 4.3, Celery 5.5 never ends such a task, so there is nothing to compare with.
    del DEATHS["sys.exit"]
LIMITS = {
    "soft limit on the task": Ending("has_a_soft_limit", "task-failed"),
    "soft limit on the call": Ending("sleeps", "task-failed", options={"soft_time_limit": 0.5}),
    "hard limit on the task": hard_limit("has_a_hard_limit"),
    "hard limit on the call": hard_limit("sleeps", time_limit=1),
    "hard limit in a regex": hard_limit("matches_slowly"),
}
LIMITS_OF_THE_APP = {
    "soft limit on the app": Ending("sleeps", "task-failed"),
    "hard limit on the app": hard_limit("outlasts_the_soft_limit"),
}
TERMINATIONS = {
    "terminate with TERM": Ending("holds", "task-revoked", after=partial(terminate, "TERM")),
    "terminate with KILL": Ending("holds", "task-revoked", after=partial(terminate, "KILL")),
    "terminate with USR1": Ending("holds", "task-failed", after=partial(terminate, "SIGUSR1")),
    "terminate by stamp": Ending("holds", "task-revoked", before=stamp, after=terminate_by_stamp),
}


def probes(endings, places=PLACES):
    return {
        f"{name}, {place}": partial(probe, ending, place)
        for name, ending in endings.items()
        for place in places
    }


def probe(ending, place, worker):
    task_id = str(uuid.uuid4())
    task = worker.task(ending.task, *ending.args).set(task_id=task_id, **ending.options)
    try:
        ending.before(worker, task)
        worker.apply(_place(worker, task, place))
        ending.after(worker, task)
        # What has been seen by the deadline says more than that there was no answer.
        with suppress(TimeoutError):
            _wait_for_the_end(worker, task_id, ending, place)
    finally:
        worker.release(task_id)
    return partial(_seen, worker, task_id, ending)


def _place(worker, task, place):
    follows = worker.task("follows", after=task.id).set(task_id=f"{task.id} next")
    on_error = worker.task("on_error", after=task.id)
    match place:
        case "in a chain":
            return chain(task, follows, app=worker.app)
        case "in a chord":
            sibling = worker.task("returns", "sibling").set(task_id=f"{task.id} sibling")
            return chord([task, sibling], follows.on_error(on_error), app=worker.app)
        case "with an error link":
            return task.on_error(on_error)
    return task


def _wait_for_the_end(worker, task_id, ending, place):
    record = worker.record
    worker.wait(
        lambda: ending.last in record.event_types(task_id) + record.names("signal", task_id)
    )
    if place == "in a chord":
        worker.wait(lambda: "task-succeeded" in record.event_types(f"{task_id} sibling"))
    if place in ("in a chain", "in a chord") and ending.last == "task-succeeded":
        worker.result(f"{task_id} next")


def _seen(worker, task_id, ending):
    record = worker.record
    links, signals = record.names("link", task_id), record.names("signal", task_id)
    if ending.is_a_hard_limit:
        # Celery calls an error link twice, and its process has 0.1 s to send `task_postrun`.
        links, signals = set(links), [name for name in signals if name != "task_postrun"]
    return {
        **outcome(worker, task_id),
        "next task": outcome(worker, f"{task_id} next"),
        "runs": runs(worker, task_id),
        # These come from several processes, so their order is not fixed.
        "links": sorted(links),
        "hooks": sorted(record.names("hook", task_id)),
        "signals": _counted(signals),
        "events": _counted(record.event_types(task_id)),
        "fields of": {event["type"]: event_fields(event) for event in record.events(task_id)},
    }


def outcome(worker, task_id):
    stored = worker.stored(task_id)
    is_error = stored["status"] in states.EXCEPTION_STATES
    result = type(stored["result"]).__name__ if is_error else stored["result"]
    return {"state": stored["status"], "result": result}


def event_fields(event):
    """Leaves out `clock`, which Celery's receiver adds to an event that has none."""
    return " ".join(sorted(set(event) - {"clock"}))


def runs(worker, task_id):
    return worker.record.names("run", task_id).count("start")


def _counted(names):
    return {name: names.count(name) for name in names}
