"""The effect of each setting. `scenarios.py` gives the values that these probes expect."""

import re
from functools import partial

from amqp.exceptions import NotFound
from kombu import Queue

from celery_comparison.probes import messages
from celery_comparison.probes.endings import let_die, outcome, runs, wait_until_holding

# Only the code that sends a task or reads its result uses these, and that is Celery's own.
OF_PRODUCERS = {
    "task_allow_error_cb_on_chord_header",
    "task_always_eager",
    "task_create_missing_queue_exchange_type",
    "task_create_missing_queue_type",
    "task_create_missing_queues",
    "task_default_delivery_mode",
    "task_default_priority",
    "task_eager_propagates",
    "task_publish_retry",
    "task_publish_retry_policy",
    "task_remote_tracebacks",
    "task_store_eager_result",
}
LOG_LINES = "from the task's logger", "at the level INFO", "from another logger", "from print"


def named(names, probe):
    """Gives a probe the name by which it counts for these settings."""
    return {f"setting {names}": probe}


def ends(task, *args):
    def probe(worker):
        task_id = worker.send(task, *args)
        worker.result(task_id)
        return lambda: {**outcome(worker, task_id), "runs": runs(worker, task_id)}

    return probe


def ends_well_at_last(task):
    def probe(worker):
        task_id = worker.send(task)
        if task == "dies_once":
            let_die(worker, task_id)
        worker.wait(lambda: worker.stored(task_id)["status"] == "SUCCESS")
        return lambda: {**outcome(worker, task_id), "runs": runs(worker, task_id)}

    return probe


def stored_after(task):
    """For a task whose result may never be stored."""

    def probe(worker):
        task_id = worker.send(task, headers={"ignore_result": True})
        worker.wait(lambda: worker.record.notes("hook", task_id))
        return partial(outcome, worker, task_id)

    return probe


def state_while_running(worker):
    task_id = worker.send("holds")
    try:
        wait_until_holding(worker, task_id)
        stored = worker.stored(task_id)
        return {"state": stored["status"], "fields": sorted(stored["result"] or ())}
    finally:
        worker.release(task_id)


def annotation(worker):
    return {"max_retries": worker.call("attribute", "max_retries")}


def child(worker):
    """Gives the request of a task that another one has sent."""
    task_id = worker.send("sends", priority=3) + " child"
    return messages.fields(worker, task_id)


def events_of_a_child(worker):
    task_id = worker.send("sends") + " child"
    worker.wait(lambda: "task-succeeded" in worker.record.event_types(task_id))
    return lambda: {"events": sorted(worker.record.event_types(task_id))}


def result_in_the_event(worker):
    task_id = worker.send("returns", [[[[[[1]]]]]])
    worker.wait(lambda: "task-succeeded" in worker.record.event_types(task_id))
    return {"result": [it["result"] for it in worker.record.events(task_id) if "result" in it]}


def no_events(worker):
    task_id = worker.send("returns")
    worker.result(task_id)
    return lambda: {"events": worker.record.event_types(task_id)}


def routed(worker):
    return {"result": worker.call("returns", queue=f"{worker.queue}-mail")}


def through_the_exchange(worker):
    conf = worker.app.conf
    route = {"exchange": conf.task_default_exchange, "routing_key": "orders.new"}
    task_id = worker.send("describes", **route)
    return {"called with": messages.fields(worker, task_id)["called with"]}


def broadcast_queues(worker):
    queues = worker.command("active_queues")
    return {"consumed": sum(queue["name"].startswith("bcast.") for queue in queues)}


def is_rate_limited(worker):
    """Six tasks at two a second take over a second, even if the first two start at once."""
    times = [worker.result(task_id) for task_id in [worker.send("now") for _ in range(6)]]
    return {"is spread out": max(times) - min(times) > 0.9}


def has_no_rate_limit(worker):
    return {"results": [worker.call("limited") for _ in range(3)]}


def most_tasks_in_a_process(worker):
    pids = []
    for _ in range(2):
        task_id = worker.send("describes")
        pids.append(worker.wait(partial(worker.record.notes, "request", task_id))[0]["pid"])
    return {"most": max(map(pids.count, pids))}


def listens_for_commands(worker):
    with worker.app.connection_for_read() as connection:
        name = f"{worker.app.conf.control_exchange}.pidbox"
        try:
            connection.default_channel.exchange_declare(name, "fanout", passive=True)
        except NotFound:
            return {"listens": False}
    return {"listens": True}


def noted(kind):
    return lambda worker: lambda: {"notes": sorted(set(worker.record.names(kind)))}


def state_file(worker):
    worker.command("revoke", task_id="to be remembered")
    files = partial(worker.rig.folder.glob, f"{worker.app.conf.worker_state_db}*")
    return lambda: {"is written": any(file.stat().st_size for file in files())}


def quorum_queue(worker):
    """The broker refuses to declare a queue as another type than it has."""
    with worker.app.connection_for_write() as connection:
        arguments = {"x-queue-type": "quorum"}
        Queue(worker.queue, queue_arguments=arguments)(connection.default_channel).declare()
    return {"after a countdown": worker.call("returns", countdown=1)}


def logs(worker):
    """Gives what stands between `<<` and each line's text, as the formats begin with that."""
    task_id = worker.send("logs")
    worker.result(task_id)

    def seen():
        output = re.sub(r"<<[\d-]+ [\d:,]+", "<<TIME", worker.output())
        return {
            line: {
                "times": output.count(line),
                "prefix": re.findall(f"<<([^<\n]*){line}", output),
                "reaches the app's handler": line in worker.record.names("root handler"),
            }
            for line in LOG_LINES
        }

    return seen


def tasks_left_in_the_queue(worker):
    """A worker of one process, with late acks and the least prefetch, holds one task of three."""
    ids = [worker.send("holds") for _ in range(3)]
    worker.wait(lambda: "holding" in worker.record.names("run", ids[0]))
    worker.wait(lambda: worker.rig.amqp.depth(worker.queue) == 2)
    for task_id in ids:
        worker.release(task_id)
    return {"results": [worker.result(task_id) for task_id in ids]}
