"""`try` with a whole message, and `enqueue` with headers and a time."""

import base64
import datetime
import json
import time

import pytest

from rig import Rig, wait_for


@pytest.fixture
def shop(rig: Rig) -> Rig:
    jobs = {
        "pay": rig.job(type="order.paid", write=["${headers.tenant}:${payload.order}"]),
        "ship": rig.job(type="order.packed"),
    }
    rig.config(queues={rig.queue: {"type_from": "${routing_key}"}}, jobs={"work": None, **jobs})
    return rig


PAID = {"payload": {"order": 7}, "headers": {"tenant": "north"}, "routing_key": "order.paid"}


def tried(rig: Rig, message: object, *arguments: str, expect: int = 0) -> dict:
    command = "try", "--json", "--message", "-", *arguments
    [report] = rig.cli_json(*command, stdin=json.dumps(message), expect=expect)
    return report


def test_try_routes_a_message_and_reports_in_json(shop: Rig):
    report = tried(shop, PAID, "--id", "m-1", "--attempt", "3")

    assert (report["committed"], report["job"], report["error"]) == (True, "pay", None)
    assert report["reply"]["outcome"] == "done"
    [run] = shop.handler.started()
    assert run.job == report["document"]
    assert (run.job["id"], run.job["attempt"]) == ("m-1", 3)
    assert run.job["keys"]["write"] == ["north:7"]


def test_flags_replace_what_the_file_says(shop: Rig):
    assert tried(shop, PAID, "--routing-key", "order.packed")["job"] == "ship"
    keys = tried(shop, PAID, "--header", "tenant=a=b")["document"]["keys"]
    assert keys["write"] == ["a=b:7"]


def test_try_fails_if_the_message_goes_elsewhere_or_nowhere(shop: Rig):
    report = tried(shop, PAID, "ship", expect=1)
    assert (report["committed"], report["job"]) == (False, "pay") and "ship" in report["error"]
    assert "no job takes" in tried(shop, PAID | {"routing_key": "new"}, expect=2)["error"]
    assert "headers.tenant" in tried(shop, PAID | {"headers": {}}, expect=2)["error"]
    assert not shop.handler.started()


def test_try_takes_a_dead_letter_as_it_is_listed(shop: Rig):
    daemon = shop.start()
    rejected = {"order": 7, "reply": {"outcome": "reject", "error": "no such order"}}
    shop.cli("enqueue", "pay", json.dumps(rejected), "--header", "tenant=north", "--id", "m-1")
    daemon.wait_settled("dead")
    [letter] = shop.cli_json("dead", "list", shop.queue, "--json")

    report = tried(shop, letter, "pay", expect=1)

    assert report["reply"] == {"outcome": "reject", "error": "no such order"}
    assert report["document"]["id"] == "m-1"


def test_a_file_may_have_a_byte_order_mark_and_a_body_that_is_not_json(shop: Rig):
    message = {"body_base64": base64.b64encode(b"\xff\x00").decode(), "routing_key": "order.packed"}
    file = shop.folder / "message.json"
    file.write_text(json.dumps(message, indent=2), encoding="utf-8-sig", newline="\r\n")

    [report] = shop.cli_json("try", "--json", "--message", str(file))

    assert report["document"]["body_base64"] == message["body_base64"]


@pytest.mark.parametrize(
    ("message", "said"),
    [({"order": 7}, "no `payload`"), ("text", "an object"), ({"body_base64": "?"}, "not base64")],
)
def test_a_file_that_is_no_message_says_why(shop: Rig, message, said):
    assert said in tried(shop, message, expect=2)["error"]


def test_with_several_queues_try_asks_which(rig: Rig):
    other = rig.new_queue("other")
    rig.config(jobs={"second": rig.job(queue=other), "work": rig.job()})
    assert other in tried(rig, {"payload": {}}, expect=2)["error"]
    assert tried(rig, {"payload": {}}, "--queue", other)["job"] == "second"


def test_enqueue_sends_headers_with_every_line(shop: Rig):
    daemon = shop.start()
    shop.cli("enqueue", "pay", "--header", "tenant=süd", stdin='{"order": 1}\n{"order": 2}\n')

    daemon.wait_settled("done", 2)
    assert {run.job["keys"]["write"][0] for run in shop.handler.started()} == {"süd:1", "süd:2"}


def test_enqueue_at_holds_a_job_until_then_and_not_for_a_time_that_has_passed(rig: Rig):
    daemon = rig.start()
    due = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=-7)))
    due += datetime.timedelta(seconds=2)

    rig.cli("enqueue", "work", "{}", "--at", due.isoformat())
    wait_for("the job", rig.handler.started)
    assert time.time() >= due.timestamp()

    rig.cli("enqueue", "work", "{}", "--at", "1000000000")
    daemon.wait_settled("done", 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--header", "tenant"], "NAME=VALUE"),
        (["--header", "leasehold-attempts=9"], "reserved"),
        (["--header", "CC=other"], "reserved"),
        (["--header", f"{'n' * 256}=1"], "1 to 255 bytes"),
        (["--header", f"big={'v' * 120_000}"], "the most is"),
        (["--at", "2031-05-17T09:30:00"], "with its offset"),
        (["--at", "2999-01-01T00:00:00Z"], "at most 30 days"),
        (["--at", "0", "--delay", "1s"], "cannot be used with"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_enqueue_refuses_what_would_not_arrive_as_given(rig: Rig, arguments, said):
    assert said in rig.cli("enqueue", "work", "{}", *arguments, expect=2).stderr
    assert rig.amqp.depth(rig.queue) == 0
