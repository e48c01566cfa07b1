"""The pool, and what an app adds to its worker: bootsteps, a Request class and Sentry."""

import uuid
from functools import partial

from celery_comparison.probes.endings import event_fields, let_die


def pool(worker):
    """Runs as many tasks at once as the app's concurrency allows."""
    size, group = worker.app.conf.worker_concurrency, str(uuid.uuid4())
    ids = [worker.send("meets", group, size) for _ in range(size)]
    processes = [worker.result(task_id) for task_id in ids]
    seen = {key: sorted(it[key] for it in processes if it[key] is not None) for key in processes[0]}
    return {"processes": len(set(seen.pop("pid"))), **seen}


def bootstep(kind, worker):
    def seen():
        notes = worker.record.notes(kind)
        return {
            "calls": [it["name"] for it in notes],
            "processes": len({it["pid"] for it in notes}),
        }

    return seen


def request_class(does, options, worker):
    task_id = worker.send("has_its_own_request", does, **options)
    if does == "calls_os_exit":
        let_die(worker, task_id)
    worker.wait(lambda: {"task-succeeded", "task-failed"} & {*worker.record.event_types(task_id)})
    return lambda: {"calls": sorted(worker.record.names("request", task_id))}


def sentry(task, worker):
    task_id = worker.send(task)
    worker.result(task_id)
    fields = "name", "mechanism", "transaction", "job"
    notes = partial(worker.record.notes, "sentry", task_id)
    return lambda: {"reports": [[note[field] for field in fields] for note in notes()]}


def exit_code(worker):
    return lambda: {"exit code": worker.process.returncode}


def events(worker):
    """Gives the fields of the events that are about the worker itself."""
    worker.wait(lambda: "worker-heartbeat" in worker.record.event_types())
    own = "worker-online", "worker-heartbeat", "worker-offline"

    events = worker.record.events
    return lambda: {it["type"]: event_fields(it) for it in events() if it["type"] in own}


BOOTSTEPS = {kind: partial(bootstep, kind) for kind in ("worker bootstep", "consumer bootstep")}
REQUEST_CLASS = {
    "Request class, return": partial(request_class, "returns", {}),
    "Request class, raise": partial(request_class, "raises", {}),
    "Request class, soft limit": partial(request_class, "sleeps", {"soft_time_limit": 0.5}),
    "Request class, hard limit": partial(request_class, "sleeps", {"time_limit": 1}),
    "Request class, death": partial(request_class, "calls_os_exit", {}),
}
SENTRY = {
    f"Sentry, {task}": partial(sentry, task)
    for task in ("returns", "raises", "throws", "retries_once", "retries_too_often")
}
