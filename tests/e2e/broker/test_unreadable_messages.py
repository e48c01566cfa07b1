"""Messages that RabbitMQ carries, and over which the client library ends its connection."""

import base64

import pytest

from rig import Rig

BINARY = b"\xff\xfe\x00\x01"


def nested(depth: int) -> dict:
    return {"a": nested(depth - 1)} if depth else {}


UNREADABLE = {
    "correlation_id": {"correlation_id": BINARY},
    "several": {"message_id": b"\xff" * 255, "type": BINARY, "reply_to": BINARY, "app_id": "shop"},
    "header-name": {"headers": {BINARY: "value", "plain": 7}},
    "inner-header-name": {"headers": {"outer": {BINARY: [1, "a"]}}},
    "deep-header": {"headers": {"deep": nested(100)}},
}


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("properties", UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_message_goes_to_the_dead_letters_whole(
    rig: Rig, kind, properties, monkeypatch
):
    monkeypatch.setattr("pika.data._MAX_FIELD_NESTING_DEPTH", 200, raising=False)
    rig.amqp.declare(rig.queue, kind)
    rig.publish({"name": "odd"}, **properties)
    rig.amqp.publish_all(rig.queue, [{"name": n} for n in range(10)])

    daemon = rig.start(ready=False)

    daemon.wait_settled("done", 10)
    daemon.wait_settled("dead")
    [listed] = rig.cli_json("dead", "list", rig.queue, "--json")
    assert (listed["reason"], listed["payload"]) == ("unreadable", {"name": "odd"})
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.payload == {"name": "odd"}
    assert properties.get("headers", {}).items() <= letter.headers.items()
    for name in properties.keys() - {"headers"}:
        assert getattr(letter.properties, name) == properties[name]


def test_a_binary_routing_key_does_not_stop_the_queue(rig: Rig):
    rig.amqp.declare(rig.queue, "classic")
    exchange = f"{rig.namespace}-events"
    with rig.amqp.channel() as channel:
        channel.exchange_declare(exchange, "fanout", auto_delete=True)
        channel.queue_bind(rig.queue, exchange)
        channel.confirm_delivery()
        channel.basic_publish(exchange, BINARY, b"{}")
    rig.publish({})

    daemon = rig.start(ready=False)

    daemon.wait_settled("done")
    [letter] = rig.amqp.take(rig.dead_queue)
    assert base64.b64decode(letter.headers["leasehold-routing-key"]) == BINARY


def test_a_thousand_unreadable_messages_cost_one_reconnect(rig: Rig):
    rig.amqp.declare(rig.queue, "classic")
    daemon = rig.start()

    rig.amqp.publish_all(rig.queue, [{}] * 1000, correlation_id=BINARY)

    daemon.wait_settled("dead", 1000)
    assert daemon.metric("reconnects_total") == 1


def test_an_unreadable_dead_letter_is_listed_and_replayed_with_its_bytes_in_base64(rig: Rig):
    rig.amqp.declare(rig.dead_queue)
    rig.amqp.publish(rig.dead_queue, {"name": "odd"}, correlation_id=BINARY)
    rig.amqp.publish(rig.dead_queue, {"name": "plain"})
    text = base64.b64encode(BINARY).decode()

    odd, plain = rig.cli_json("dead", "list", rig.queue, "--json")
    rig.cli("dead", "replay", rig.queue, "--limit", "1")

    assert (odd["properties"]["correlation_id"], plain["payload"]["name"]) == (text, "plain")
    rig.start()
    assert rig.handler.wait_finished()[0].job["properties"]["correlation_id"] == text


def test_a_message_that_the_brokers_own_headers_take_past_a_frame_is_moved_too(rig: Rig):
    rig.amqp.declare(rig.queue, "classic")
    before = rig.new_queue("before")
    onward = {"dead_letter_exchange": "", "dead_letter_routing_key": rig.queue}
    rig.amqp.declare(before, "classic", message_ttl=0, **onward)
    headers = {"padding": "x" * (131_072 - 100)}
    daemon = rig.start()

    rig.amqp.publish(before, {"name": "wide"}, headers=headers)

    daemon.wait_settled("dead")
    letter, annex = rig.amqp.take(rig.dead_queue, 2)
    assert (letter.payload, annex.payload) == ({"name": "wide"}, headers)
