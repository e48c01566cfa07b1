"""Which job takes a message, and the keys that its templates make."""

import base64

import pytest

from rig import Rig


def jobs_by_name(rig: Rig, count: int) -> dict[str, str]:
    return {run.name: run.job["job"] for run in rig.handler.wait_started(count)}


def test_a_type_picks_its_job_and_the_rest_go_to_the_job_without_one(rig: Rig):
    jobs = {"a": rig.job(type="a"), "b": rig.job(type=["b", "7"]), "rest": rig.job()}
    type_from = ["${properties.type}", "${payload.kind}"]
    rig.start(rig.config(queues={rig.queue: {"type_from": type_from}}, jobs=jobs))

    rig.publish({"name": "property"}, type="a")
    rig.publish({"name": "second template", "kind": "b"}, type="unknown")
    rig.publish({"name": "array", "kind": ["x", "a"]})
    rig.publish({"name": "number", "kind": 7})
    rig.publish({"name": "unknown"}, type="z")
    rig.publish({"name": "none"})
    rig.publish({"name": "named"}, type="a", headers={"leasehold-job": "b"})

    assert jobs_by_name(rig, 7) == {
        "property": "a",
        "second template": "b",
        "array": "a",
        "number": "b",
        "unknown": "rest",
        "none": "rest",
        "named": "b",
    }


def test_a_wildcard_makes_a_key_for_each_element_and_equal_keys_count_once(rig: Rig):
    job = rig.job(write=["sku:${payload.items[*].sku}"], read=["sku:42", "$$${payload.name}"])
    rig.start(rig.config(jobs={"work": job}))

    rig.publish({"name": "some", "items": [{"sku": sku} for sku in (42, 42.0, "42", "tea")]})
    rig.publish({"name": "none", "items": []})

    assert {run.name: run.job["keys"] for run in rig.handler.wait_started(2)} == {
        "some": {"write": ["sku:42", "sku:tea"], "read": ["$some"]},
        "none": {"write": [], "read": ["$none", "sku:42"]},
    }


@pytest.mark.parametrize("bad", [{}, {"sku": None}, {"sku": ""}, {"sku": [1]}])
def test_one_element_without_a_value_keeps_the_job_from_running(rig: Rig, bad):
    rig.start(rig.config(jobs={"work": rig.job(write=["sku:${payload.items[*].sku}"])}))

    rig.publish({"items": [{"sku": "tea"}, bad]})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "template"
    assert "sku:${payload.items[*].sku}" in letter.headers["leasehold-error"]
    assert rig.handler.started() == []


def test_a_body_that_is_not_json_is_keyed_by_its_headers_and_given_in_base64(rig: Rig):
    write = ["${headers['x-tenant']}/${headers.meta.ids[1]}/${properties.app_id}"]
    rig.start(rig.config(jobs={"work": rig.job(write=write)}))

    headers = {"x-tenant": "acme", "meta": {"ids": [1, 2], "nothing": None}}
    rig.publish(b"\xac\xed\x00\x05", headers=headers, app_id="shop")

    [run] = rig.handler.wait_started()
    assert run.job["keys"]["write"] == ["acme/2/shop"]
    assert run.job["headers"] == headers
    assert (run.payload, base64.b64decode(run.job["body_base64"])) == (None, b"\xac\xed\x00\x05")


def test_an_order_id_above_2_to_the_53_keeps_its_last_digit_everywhere(rig: Rig):
    job = rig.job(id="${payload.order}", write=["order:${payload.order}"])
    daemon = rig.start(rig.config(jobs={"work": job}))
    orders = [9007199254740992, 9007199254740993]

    for order in orders:
        reply = {"state": {f"order:{order}": order}, "result": order}
        rig.publish({"order": order, "reply": reply})

    daemon.wait_settled("done", 2)
    seen = sorted((run.job["id"], run.payload["order"]) for run in rig.handler.started())
    assert seen == [(str(order), order) for order in orders]
    assert rig.state("order:9007199254740993") == 9007199254740993
    assert rig.cli_json("result", "work", "9007199254740993") == [9007199254740993]
