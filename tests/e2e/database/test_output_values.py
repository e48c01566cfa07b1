"""Every value that a payload can have can also be an output, with or without a database."""

import json
import sys

import pytest

from rig import ROOT, Rig, wait_for
from shared import events_queue

HANDLER = """
import os, psycopg, leasehold

def produce(job, order):
    job.enqueue("child", order["value"])
    job.then("last", order["value"])
    job.publish("amq.direct", order["events"], order["value"], headers={"cut": "\\ud83d"})
    return order["value"]

def work(order):
    job = leasehold.current()
    if job.claim is None:
        job.state["key"] = order["value"]
        return produce(job, order)
    with psycopg.connect(os.environ["DATABASE_URL"]) as db, job.transaction(db) as transaction:
        transaction.result = produce(job, order)

def last(value):
    return [value, leasehold.current().children[0].result]

leasehold.serve(work, last, {"child": lambda value: value})
"""
VALUE = {"nul": "a\0b", "half": "\ud83d", "\udc00": [1e300, 1e-7, 10**40, "\\u0000 ~0 😀"]}


@pytest.mark.parametrize("has_database", [False, True])
def test_results_state_and_messages_keep_such_values(rig: Rig, database, has_database):
    (rig.folder / "app.py").write_text(HANDLER)
    events = events_queue(rig)
    work = {"id": "${payload.id}", "write": "key", "publish_to": "amq.direct"}
    config = rig.config(
        databases={"main": {"url": database.url}},
        handlers={"app": {"kind": "process", "command": [sys.executable, "app.py"]}},
        defaults={"queue": rig.queue, "handler": "app"},
        jobs={
            "work": work | ({"database": "main"} if has_database else {"history": 1}),
            "child": {"type": "child"},
            "last": {"type": "last", "id": "the-${headers.absent ?? 'last'}"},
        },
    )
    env = {"DATABASE_URL": database.url, "PYTHONPATH": str(ROOT / "python")}
    daemon = rig.start(config, env=env)
    payload = json.dumps({"id": 1, "events": events, "value": VALUE})

    printed = rig.cli("enqueue", "work", payload, "--wait").stdout
    daemon.wait_settled("done", 3)
    assert (json.loads(printed), len(printed) < 200) == (VALUE, True)
    assert rig.cli_json("result", "last", "the-last") == [[VALUE, VALUE]]
    assert rig.cli_json("job", "work", "1", "--json")[0]["found"][0]["result"] == VALUE
    [message] = rig.amqp.take(events)
    assert (message.payload, message.headers) == (VALUE, {"cut": "\ufffd"})
    if has_database:
        rig.redis.delete(*rig.redis.keys(f"{{{rig.namespace}}}:records:*"))
    else:
        assert rig.cli_json("state", "get", "key") == [VALUE]
    assert rig.cli("result", "work", "1").stdout == printed
    assert daemon.settled("retried") == 0


def test_an_error_that_is_cut_inside_a_surrogate_pair_keeps_its_outcome(rig: Rig):
    rig.start(rig.config())
    rig.publish({"reply": {"outcome": "reject", "error": "cut \ud83d"}})
    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.headers["leasehold-reason"], letter.headers["leasehold-error"]) == (
        "rejected",
        "cut \ufffd",
    )


def test_a_receipt_keeps_such_a_result_after_the_job_is_forgotten(rig: Rig, database):
    job = rig.job(id="${payload.id}", database="main", remember="1ms")
    daemon = rig.start(rig.config(databases={"main": {"url": database.url}}, jobs={"work": job}))
    answers = rig.new_queue("answers")
    rig.amqp.declare(answers, "classic")
    rig.publish({"id": 1, "gate": "gate"}, reply_to=answers)
    claim = rig.handler.wait_started()[0].job["claim"]
    database.sql("SELECT leasehold.commit(%s, %s)", claim, json.dumps({"result": VALUE}))
    wait_for("the sweep", lambda: database.value("SELECT count(*) FROM leasehold.done") == 0)

    rig.handler.open("gate")
    assert rig.amqp.take(answers)[0].payload == VALUE
    daemon.wait_settled("done")
