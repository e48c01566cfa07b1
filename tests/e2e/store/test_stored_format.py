"""What format 1 stored opens whole. docs/format.md describes it."""

import base64
import hashlib
import json
import re
from pathlib import Path

from rig import Rig

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1.json"


def record_name(parts: list[str]) -> str:
    framed = b"".join(len(part).to_bytes(8) + part for part in map(str.encode, parts))
    return base64.urlsafe_b64encode(hashlib.sha256(framed).digest()[:16]).decode().rstrip("=")


def restore(rig: Rig) -> None:
    fixture = json.loads(re.sub(r'"Q(?=[".])', f'"{rig.queue}', FIXTURE.read_text()))
    stored, prefix = fixture["redis"], f"{{{rig.namespace}}}:"
    rig.redis.hset(f"{prefix}meta", mapping=stored["meta"])
    rig.redis.zadd(f"{prefix}cancelled", stored["cancelled"])
    for key, value in stored["state"].items():
        rig.redis.set(f"{prefix}state:{key}", value)
    for record in stored["records"]:
        rig.redis.set(f"{prefix}done:{record_name(record['name'])}", record["value"])

    with rig.amqp.channel() as channel:
        for queue, arguments in fixture["queues"].items():
            channel.queue_declare(queue, durable=True, arguments=arguments)
        for binding in fixture["bindings"]:
            channel.exchange_declare(binding["exchange"], "topic", durable=True)
            bind = channel.queue_bind if "queue" in binding else channel.exchange_bind
            target = binding.get("queue") or binding["to_exchange"]
            bind(target, binding["exchange"], binding["pattern"])
    for message in fixture["messages"]:
        rig.amqp.publish(message.pop("routing_key"), message.pop("body").encode(), **message)


def test_state_records_and_queued_delayed_and_dead_messages_open_whole(rig: Rig):
    restore(rig)
    jobs = {
        "pay": rig.job(type="pay", id="${payload.id}", read=["account:a"]),
        "receipt": rig.job(type="receipt", remember="1h"),
    }
    daemon = rig.start(rig.config(jobs=jobs))

    for outcome, count in {"done": 2, "duplicate": 2, "cancelled": 1}.items():
        daemon.wait_settled(outcome, count)
    assert rig.cli_json("result", "pay", "t-1") == [{"paid": True}]
    assert [run.job["id"] for run in rig.handler.started("receipt")] == ["r-1"]
    [delayed] = (run.job for run in rig.handler.started("delayed"))
    assert (delayed["attempt"], delayed["routing_key"]) == (3, "payments.eu")
    assert (delayed["headers"], delayed["properties"]) == ({"tenant": "north"}, {"user_id": "shop"})
    assert delayed["state"] == {"account:a": {"balance": 12345678901234567890}}
    assert delayed["fence"] > 4_000_000_000_000_000

    [dead] = rig.cli_json("dead", "list", rig.queue, "--json")
    shown = [dead[field] for field in ("job", "id", "reason", "error", "attempts", "routing_key")]
    assert shown == ["pay", "t-4", "exhausted", "bank is busy", 15, "payments.us"]
    rig.cli("dead", "replay", rig.queue)
    daemon.wait_settled("done", 3)
    assert [run.attempt for run in rig.handler.started("dead")] == [1, 2]
    assert not daemon.logs("used as it is"), "the work queue's arguments have changed"
