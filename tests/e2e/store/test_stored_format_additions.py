"""What ordered queues, composed jobs, histories and databases have stored opens whole.

The fixture is what a daemon with this config left behind, with its delays moved into the past.
Redis's bytes are in it as Latin-1 text. Its digests depend on the names of the namespace and its
queues, so those are fixed.
"""

import json
from pathlib import Path

from rig import Rig, wait_for

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1-additions.json"


def configure(rig: Rig, database):
    rig.namespace = "stored"
    plain, ordered = rig.new_queue("plain"), rig.new_queue("ordered")
    jobs = {name: rig.job(queue=plain, type=name) for name in ("parent", "child", "report", "tick")}
    return rig.config(
        databases={"main": {"url": database.url}},
        queues={ordered: {"ordered": True}},
        schedules={"tick": {"cron": "0 0 1 1 *", "job": "tick"}},
        jobs=jobs
        | {
            "edit": rig.job(queue=plain, type="edit", debounce={"key": "doc", "quiet": "1h"}),
            "pay": rig.job(queue=plain, type="pay", id="${payload.name}", database="main"),
            "step": rig.job(queue=ordered, id="${payload.name}", write="order", history=5),
        },
    )


def restore(rig: Rig, database):
    fixture = json.loads(FIXTURE.read_text())
    for name, stored in fixture["redis"].items():
        [(kind, value)] = stored.items()
        command = {"string": "SET", "hash": "HSET", "zset": "ZADD", "set": "SADD", "list": "RPUSH"}
        arguments = (part.encode("latin-1") for part in value)
        rig.redis.execute_command(command[kind], f"{{stored}}:{name}", *arguments)
    for queue, arguments in fixture["queues"].items():
        with rig.amqp.channel() as channel:
            channel.queue_declare(queue, durable=True, arguments=arguments)
    for message in fixture["messages"]:
        rig.amqp.publish(message.pop("queue"), message.pop("body").encode(), **message)
    for row in fixture["done"]:
        record = "json_populate_record(NULL::leasehold.done, %s::json)"
        row["is_autocommit"] = False
        database.sql(f"INSERT INTO leasehold.done SELECT * FROM {record}", json.dumps(row))


def test_places_fan_ins_debounces_schedules_histories_and_claims_open_whole(rig: Rig, database):
    config = configure(rig, database)
    restore(rig, database)
    daemon = rig.start(config)

    [report] = rig.handler.wait_finished(name="report")
    assert [(child["id"], child["result"]) for child in report.job["children"]] == [
        ("early", 1),
        ("late", 2),
    ]
    daemon.wait_settled("superseded", job_name="edit")
    rig.handler.wait_finished(name="second edit")
    daemon.wait_settled("duplicate", job_name="pay")
    rig.handler.wait_finished(name="receipt")
    assert len(rig.redis.keys("{stored}:schedule:*")) == 1
    assert "tick-2026-01-01T00:00:00Z" not in [run.job["id"] for run in rig.handler.started()]

    assert [change["id"] for change in rig.cli_json("state", "history", "order")] == ["created"]
    daemon.wait_log("this replica is the sequencer")
    daemon.wait_metric("order_jobs", 2, state="parked")
    rig.cli("dead", "purge", "stored-ordered", "--yes")
    wait_for("the parked jobs to commit", lambda: rig.state("order") == 3)
    steps = [run.name for run in rig.handler.started() if run.job["job"] == "step"]
    assert steps == ["packed", "shipped"]
