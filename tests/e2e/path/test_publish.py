"""`publish` in a reply: messages to the user's exchanges, after the commit."""

import pytest

from rig.refused_event import RefusedEvent


@pytest.fixture
def exchange(rig):
    name = f"{rig.namespace}-events"
    yield name
    with rig.amqp.channel() as channel:
        channel.exchange_delete(name)


def subscribe(rig, exchange, pattern="#"):
    queue = rig.new_queue("subscriber")
    rig.amqp.declare(queue, "classic")
    with rig.amqp.channel() as channel:
        channel.exchange_declare(exchange, "topic")
        channel.queue_bind(queue, exchange, pattern)
    return queue


def start(rig, exchange):
    return rig.start(rig.config(jobs={"work": rig.job(write="a", publish_to=exchange)}))


def test_messages_arrive_in_order_and_a_redelivery_sends_them_under_the_same_ids(rig, exchange):
    subscriber, refused = subscribe(rig, exchange, "order.*"), RefusedEvent(rig)
    doomed = start(rig, [exchange, refused.exchange])
    headers = {"tenant": "north", "version": 2, "test": False}
    heard = [
        {"exchange": exchange, "routing_key": f"order.{n}", "payload": n, "headers": headers}
        for n in range(1000)
    ]
    unheard = {"exchange": exchange, "routing_key": "x"}

    rig.publish({"add": 1, "reply": {"publish": [unheard, *heard, refused.message]}})
    first = rig.amqp.take(subscriber, 1000)
    refused.redeliver(doomed)
    rig.start().wait_settled("duplicate")

    assert [(m.routing_key, m.payload) for m in first] == [(f"order.{n}", n) for n in range(1000)]
    assert (first[0].headers, first[0].properties.delivery_mode) == (headers, 2)
    ids = [m.properties.message_id for m in first]
    assert [m.properties.message_id for m in rig.amqp.take(subscriber, 1000)] == ids
    assert (len(set(ids)), rig.state("a")) == (1000, 1)


def test_a_message_that_cannot_be_sent_fails_the_attempt_and_commits_nothing(rig, exchange):
    subscriber = subscribe(rig, exchange)
    job = rig.job(write="a", publish_to=exchange, retry={"attempts": 1})
    rig.start(rig.config(jobs={"work": job}))
    for change, error in [
        ({"exchange": "amq.topic"}, "not in the job's `publish_to`"),
        ({"routing_key": "k" * 256}, "at most 255 bytes"),
        ({"headers": {"CC": "other"}}, "is reserved"),
        ({"headers": {"deep": {"a": 1}}}, "not text, a number or a boolean"),
        ({"exchange": None}, "malformed"),
    ]:
        good = {"exchange": exchange}
        rig.publish({"add": 1, "reply": {"publish": [good, good | change]}})
        assert error in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
    assert (rig.state("a"), rig.amqp.depth(subscriber)) == (None, 0)


def test_a_missing_exchange_holds_its_job_through_a_crash_and_no_other(rig, exchange):
    daemon = start(rig, exchange)
    doctor = rig.cli("doctor", expect=1)
    assert exchange in doctor.stdout
    rig.publish({"add": 1, "reply": {"publish": [{"exchange": exchange}]}}, message_id="m")
    daemon.wait_log("of `publish_to` does not exist")
    rig.publish({"add": 10}, message_id="n")
    daemon.wait_settled("done")
    daemon.kill()

    subscriber = subscribe(rig, exchange)
    rig.start()
    assert rig.amqp.take(subscriber)[0].payload is None
    assert rig.state("a") == 11
