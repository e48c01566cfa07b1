"""Each kind of message, and all the fields of `task.request` that it leads to."""

import re
import time
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from socket import gethostname

from celery import chain, chord

PAST = datetime(2020, 1, 1, tzinfo=UTC)
FUTURE = datetime(2100, 1, 1, tzinfo=UTC)
PLAIN = None, True, -1, 2**62, 1.0, 1e-7, "", "é\0😀", [1, [2]], {"b": 1, "a": {}}
RICH = PAST, date(2020, 1, 1), Decimal("0.10"), uuid.UUID(int=1), b"\xff", 2**70, float("inf")
HEADERS = {"text": "é", "number": 2**40, "real": 0.5, "flag": True, "none": None, "list": [1, "a"]}

# These fields of the request keep their default under Celery's worker, whatever the message.
ALWAYS_THE_DEFAULT = {"is_eager", "logfile", "loglevel", "taskset", "utc"}


def fields(worker, task_id):
    """Leaves out what has a probe of its own, so that one difference does not fail them all."""
    seen = dict(_note(worker, task_id)["fields"])
    del seen["properties"], seen["hostname"]
    return seen | {"delivery_info": {"priority": seen["delivery_info"]["priority"]}}


def _note(worker, task_id):
    return worker.wait(lambda: worker.record.notes("request", task_id))[0]


def sent_with(*args, **options):
    return lambda worker: fields(worker, worker.send("describes", *args, **options))


def protocol_1(worker):
    task_id = str(uuid.uuid4())
    message = worker.app.amqp.as_task_v1(
        task_id, "describes", [1], {"a": 2}, eta=PAST, expires=FUTURE, group_id="a group"
    )
    worker.publish(message.body, **message.properties)
    return fields(worker, task_id)


def pickled_protocol_1(worker):
    task_id = str(uuid.uuid4())
    message = worker.app.amqp.as_task_v1(task_id, "describes")
    worker.publish(message.body, serializer="pickle", **message.properties)
    has_run = partial(worker.record.notes, "request", task_id)
    worker.wait(lambda: has_run() or "cannot be found" in worker.output())
    return {"runs": bool(has_run())}


def hybrid(worker):
    """This has the headers of protocol 2, and the body of protocol 1."""
    named = {"task": "describes", "id": str(uuid.uuid4())}
    worker.publish({**named, "args": [1], "kwargs": {"a": 2}, "retries": 1}, headers=named)
    return fields(worker, named["id"])


def fewest_headers(worker):
    named = {"task": "describes", "id": str(uuid.uuid4())}
    worker.publish([[1], {}, None], headers=named)
    return fields(worker, named["id"])


def in_a_canvas(make):
    def probe(worker):
        task = worker.task("describes").set(task_id=str(uuid.uuid4()))
        worker.apply(make(task, worker.task("process").set(immutable=True)))
        return fields(worker, task.id)

    return probe


def with_stamps(task, _other):
    task.stamp(batch="a")
    # Celery keeps the names of stamps in a set, so with two their order would vary.
    return task


def with_links(task, other):
    task.link(other)
    return task.on_error(other.clone())


def from_a_task(worker):
    return fields(worker, worker.send("sends") + " child")


def replacement(worker):
    return fields(worker, worker.send("is_replaced"))


def properties(worker):
    options = {"app_id": "shop", "message_id": "1", "type": "order", "timestamp": 1577836800}
    task_id = worker.send("describes", priority=5, delivery_mode=1, expiration=600, **options)
    return {"properties": _note(worker, task_id)["fields"]["properties"]}


def hostname(worker):
    name = _note(worker, worker.send("describes"))["fields"]["hostname"].strip("'")
    return {"hostname": re.sub(r"\d+@", "PID@", name).replace(f"@{gethostname()}", "@HOST")}


def delivery_info(worker):
    route = {"exchange": worker.queue, "routing_key": worker.queue}
    return {
        "by queue": _note(worker, worker.send("describes"))["fields"]["delivery_info"],
        "by exchange": _note(worker, worker.send("describes", **route))["fields"]["delivery_info"],
    }


def waits(write_eta, worker):
    due = datetime.now(UTC) + timedelta(seconds=1.5)
    task_id = worker.send("describes", headers={"eta": write_eta(due).isoformat()})
    return {"is early": _note(worker, task_id)["at"] < due.timestamp() - 0.01}


def countdown(worker):
    due = time.time() + 1
    return {"is early": worker.call("now", countdown=1) < due - 0.01}


def kept_after_failing(worker):
    task_id = worker.send("raises")
    worker.result(task_id)

    def seen():
        amqp, queue = worker.rig.amqp, worker.rig.dead_queue
        letters = amqp.take(queue, depth) if (depth := amqp.depth(queue)) else []
        return {"dead letters": [it.headers.get("id") for it in letters].count(task_id)}

    return seen


PROBES = {
    "protocol 2": sent_with(1, kwargs={"a": 2}),
    "protocol 1": protocol_1,
    "hybrid protocol": hybrid,
    "fewest headers": fewest_headers,
    "json": sent_with(*PLAIN, *RICH),
    "pickle": sent_with(*PLAIN, *RICH, {1}, (1, 2), {1: 2}, serializer="pickle"),
    "msgpack": sent_with(*PLAIN, b"\xff", serializer="msgpack"),
    **{name: sent_with(*PLAIN, compression=name) for name in ("gzip", "bzip2", "lzma")},
    "headers": sent_with(headers=HEADERS),
    "headers of rare types": sent_with(
        headers={"table": {"a": {"b": 1}}, "bytes": b"\xff", "time": PAST, "sum": Decimal("0.10")}
    ),
    "priority": sent_with(priority=5),
    "shadow": sent_with(shadow="another name"),
    "ignore_result": sent_with(ignore_result=True),
    "time limits": sent_with(time_limit=60, soft_time_limit=50.5),
    "retries": sent_with(retries=2),
    "argsrepr": sent_with("secret", argsrepr="(hidden)", kwargsrepr="{hidden}"),
    "past eta": sent_with(eta=PAST),
    "expires": sent_with(headers={"expires": FUTURE.isoformat()}, expiration=600),
    "stamps": in_a_canvas(with_stamps),
    "links": in_a_canvas(with_links),
    "chain": in_a_canvas(lambda task, other: chain(task, other, app=task.app)),
    "chord": in_a_canvas(lambda task, other: chord([other.clone(), task], other, app=task.app)),
    "from a task": from_a_task,
    "replacement": replacement,
}
OTHER_PROBES = {
    "delivery_info": delivery_info,
    "properties": properties,
    "hostname": hostname,
    "protocol 1 in pickle": pickled_protocol_1,
    "countdown": countdown,
    "aware eta": partial(waits, lambda due: due.astimezone(timezone(timedelta(hours=-5)))),
    "naive eta": partial(waits, lambda due: due.replace(tzinfo=None)),
    "a failed task's message": kept_after_failing,
}
