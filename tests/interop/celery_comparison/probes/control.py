"""Each remote control command, and the shape of its reply."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from celery.worker.control import Panel

from celery_comparison.probes.endings import outcome, wait_until_holding

# The arguments of the commands that leave the worker as it was.
HARMLESS = {
    "active_queues": {},
    "clock": {},
    "conf": {},
    # A real election crashes a worker that is alone, so this one lacks its arguments.
    "election": {},
    "heartbeat": {},
    "hello": {"from_node": "another@host"},
    "memdump": {},
    "memsample": {},
    "objgraph": {},
    "ping": {},
    "registered": {},
    "report": {},
    "revoke": {"task_id": "never sent"},
    "revoke_by_stamped_headers": {"headers": {"batch": "never sent"}},
    "stats": {},
    "terminate": {"signal": "TERM", "task_id": "never sent"},
}
# The replies that are compared word for word. Of the others, only the shape is.
WORDS = "ok", "error"


def shape(value):
    match value:
        case dict():
            return {key: it if key in WORDS else shape(it) for key, it in value.items()}
        case list():
            return {"each": shape(value[0])} if value else "empty list"
    return type(value).__name__


def reply(name, arguments, worker):
    answer = worker.command(name, **arguments)
    if name in ("registered", "dump_tasks"):
        return {"reply": answer}
    if name in ("conf", "dump_conf"):
        return {"reply": {key: answer.get(key) for key in ("worker_concurrency", "extensions")}}
    if name == "report":
        return {"reply": {key: type(it).__name__ for key, it in answer.items()}}
    if name == "stats":
        # These count the tasks so far, and describe the insides of billiard's pool.
        answer["total"], answer["pool"]["writes"] = "counts", "counts"
        # leasehold turns on `confirm_publish`, as the manual says.
        del answer["broker"]["transport_options"]
    if name == "hello":
        answer["revoked"] = type(answer["revoked"])()
    return {"reply": shape(answer)}


def revoked(name, worker):
    worker.command("revoke", task_id="revoked before")
    return {"lists it": "revoked before" in worker.command(name)}


def running(name, worker):
    """Asks about a task while it runs."""
    task_id = worker.send("holds")
    try:
        wait_until_holding(worker, task_id)
        if name == "query_task":
            state, request = worker.command(name, ids=[task_id]).get(task_id, (None, None))
            return {"state": state, "request": shape(request)}
        return {"reply": shape([it for it in worker.command(name) if it["id"] == task_id])}
    finally:
        worker.release(task_id)
        worker.result(task_id)


def scheduled(name, worker):
    task_id = _send_for_later(worker)
    return {"lists it": task_id in [it["request"]["id"] for it in worker.command(name)]}


def revoke_a_waiting_task(worker):
    task_id = _send_for_later(worker)
    worker.command("revoke", task_id=task_id)
    return outcome(worker, task_id)


def _send_for_later(worker):
    task_id = worker.send("returns", countdown=3600)
    # The queue keeps its order, so the worker has seen the first task once the second has run.
    worker.call("returns")
    return task_id


def reserved(name, worker):
    """Asks while every process is busy, and one more task has been sent."""
    busy = [worker.send("holds") for _ in range(worker.app.conf.worker_concurrency)]
    try:
        for task_id in busy:
            wait_until_holding(worker, task_id)
        waiting = worker.send("returns")
        worker.wait(lambda: not _ready_messages(worker))
        # A message may still be on its way to the worker, so one empty reply says too little.
        replies = (worker.command(name) for _ in range(20))
        return {"lists it": any(waiting in [it["id"] for it in each] for each in replies)}
    finally:
        for task_id in busy:
            worker.release(task_id)
            worker.result(task_id)


def _ready_messages(worker):
    with worker.app.connection_for_read() as connection:
        return connection.default_channel.queue_declare(worker.queue, passive=True).message_count


def events_off_and_on(name, worker):
    answer = worker.command(name)
    task_id = worker.send("returns")
    worker.result(task_id)
    if name == "enable_events":
        worker.wait(lambda: "task-succeeded" in worker.record.event_types(task_id))
    return lambda: {"reply": answer, "events": sorted(worker.record.event_types(task_id))}


def with_the_queue(name, worker):
    return reply(name, {"queue": f"{worker.queue}-mail"}, worker)


def shutdown(worker):
    """Celery's worker exits with no reply, so the command is sent from a thread that may wait."""
    replies = []

    def send():
        with suppress(TimeoutError):
            replies.append(worker.command("shutdown", timeout=5))

    with ThreadPoolExecutor() as thread:
        thread.submit(send)
        worker.wait(lambda: replies or worker.process.poll() is not None)
    return {"reply": replies[0] if replies else {"ok": "it exits"}}


def _named(probes):
    """Adds the aliases, such as `dump_active` for `active`."""
    aliases = {meta.alias: name for name, meta in Panel.meta.items() if meta.alias}
    probes = probes | {alias: probes[name] for alias, name in aliases.items() if name in probes}
    return {f"command {name}": partial(probe, name) for name, probe in probes.items()}


def _with(**arguments):
    return lambda name, worker: reply(name, arguments, worker)


def _in_turn(probes):
    return [{name: probe} for name, probe in _named(probes).items()]


STAGES = [
    {
        **_named({name: _with(**arguments) for name, arguments in HARMLESS.items()}),
        **_named({"revoked": revoked, "scheduled": scheduled}),
        **_named({"active": running, "query_task": running}),
        "revoke a task that waits": revoke_a_waiting_task,
    },
    *_in_turn({"reserved": reserved}),
]
# These change the worker, so they come after all other probes.
LAST_STAGES = [
    *_in_turn({"disable_events": events_off_and_on, "enable_events": events_off_and_on}),
    *_in_turn({"add_consumer": with_the_queue, "cancel_consumer": with_the_queue}),
    *_in_turn(
        {
            "rate_limit": _with(task_name="now", rate_limit="100/s"),
            "time_limit": _with(task_name="now", soft=50, hard=60),
            "autoscale": _with(max=3, min=1),
            "pool_restart": _with(),
            "pool_shrink": _with(n=1),
            "pool_grow": _with(n=1),
        }
    ),
]
