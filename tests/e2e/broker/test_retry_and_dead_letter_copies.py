"""A retry or a dead letter is a published copy. RabbitMQ has many ways to lose or refuse one."""

import secrets
from datetime import datetime
from decimal import Decimal
from urllib.parse import urlsplit

import pika
import pytest

from rig import Daemon, Rig, holds_for, wait_for

FRAME_MAX = 131_072
REJECT = {"outcome": "reject", "error": "no"}


@pytest.fixture
def daemon(rig: Rig) -> Daemon:
    retry = {"attempts": 3, "delay": "100ms", "max_delay": "100ms"}
    return rig.start(rig.config(jobs={"work": rig.job(retry=retry)}))


def test_every_attempt_sees_the_same_message(rig: Rig, daemon):
    headers = {"text": "é", "big": 2**60, "price": Decimal("1.5"), "at": datetime(2020, 1, 2)}
    login = urlsplit(rig.amqp.url).username

    rig.publish(
        b'{"fail": 2, "n": 9007199254740993}',
        headers=headers | {"bytes": b"\xff\x00", "list": [True, None], "x-tenant": "acme"},
        user_id=login,
        priority=3,
        timestamp=1_700_000_000,
        content_type="text/plain",
    )

    daemon.wait_settled("done")
    first, *later = rig.handler.started()
    assert len(later) == 2
    for run in later:
        for field in ("id", "payload", "headers", "routing_key"):
            assert run.job[field] == first.job[field]
        assert first.job["properties"].items() <= run.job["properties"].items()


def test_a_nul_in_a_property_survives_a_retry_and_a_replay(rig: Rig, daemon):
    """A producer in C easily sends the NUL that ends its text."""
    sent = {"message_id": "order-7\0", "correlation_id": "a\0b", "type": "paid\0"}
    rig.publish({"fail": 9}, **sent)
    daemon.wait_settled("dead")

    rig.cli("dead", "replay", rig.queue)

    daemon.wait_settled("dead", 2)
    runs = rig.handler.started()
    assert [run.job["id"] for run in runs] == [sent["message_id"]] * 6
    assert all(sent.items() <= run.job["properties"].items() for run in runs)


def test_a_new_id_outranks_the_one_with_a_nul_that_a_copy_has_left_in_its_headers(rig: Rig, daemon):
    rig.publish({}, message_id="new", headers={"leasehold-with-nul": {"message_id": "old\0"}})

    daemon.wait_settled("done")
    assert [run.job["id"] for run in rig.handler.started()] == ["new"]


def test_a_copy_is_persistent_though_its_original_was_not(rig: Rig, daemon):
    rig.publish({"reply": REJECT}, delivery_mode=1)

    assert rig.amqp.take(rig.dead_queue)[0].properties.delivery_mode == 2


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_a_copy_is_not_routed_to_the_originals_other_recipients(rig: Rig, daemon, header):
    other = rig.new_queue("other")
    rig.amqp.declare(other, "classic")

    rig.publish({"fail": 9}, headers={header: [other]})

    daemon.wait_settled("dead")
    assert rig.amqp.depth(other) == 1
    assert len(rig.handler.started()) == 3


def test_an_expiration_neither_hastens_a_retry_nor_ends_a_dead_letter(rig: Rig, daemon):
    rig.publish({"name": "retried", "fail": 1, "after": "3200ms"}, expiration="1500")
    rig.publish({"name": "dead", "reply": REJECT}, expiration="1500")

    first, second = rig.handler.wait_started(2, name="retried")

    assert second.started - first.finished >= 3.2
    assert rig.amqp.take(rig.dead_queue)[0].properties.expiration is None


def test_passing_through_one_delay_queue_many_times_is_no_dead_letter_cycle(rig: Rig):
    retry = {"attempts": 30, "delay": "100ms", "max_delay": "100ms"}
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry=retry)}))

    rig.publish({"fail": 24})

    daemon.wait_settled("done")
    assert [run.attempt for run in rig.handler.started()] == list(range(1, 26))


def test_counts_that_a_producer_sent_neither_drop_a_job_nor_spend_its_attempts(rig: Rig, daemon):
    deaths = [
        {"queue": queue, "reason": "expired", "count": 50, "exchange": "", "routing-keys": [queue]}
        for queue in (rig.queue, f"{rig.queue}.delay.100")
    ]

    rig.publish({"fail": 2}, headers={"x-death": deaths, "x-delivery-count": 5})

    daemon.wait_settled("done")
    assert [run.attempt for run in rig.handler.started()] == [1, 2, 3]


def test_a_job_from_a_direct_reply_to_caller_can_be_retried_and_dead_lettered(rig: Rig, daemon):
    with rig.amqp.channel() as caller:
        caller.basic_consume("amq.rabbitmq.reply-to", lambda *_: None, auto_ack=True)
        properties = pika.BasicProperties(reply_to="amq.rabbitmq.reply-to")
        caller.basic_publish("", rig.queue, b'{"gate": "go", "fail": 9}', properties)
        rig.handler.wait_started()

    rig.handler.open("go")

    daemon.wait_settled("dead")
    assert len(rig.handler.started()) == 3


def test_a_retry_goes_back_to_its_queue_and_not_to_the_exchange(rig: Rig):
    key, bystander = secrets.token_hex(8), rig.new_queue("bystander")
    bindings = [{"exchange": "amq.direct", "routing_key": key}]
    daemon = rig.start(rig.config(queues={rig.queue: {"bindings": bindings}}))
    rig.amqp.declare(bystander, "classic")
    with rig.amqp.channel() as channel:
        channel.queue_bind(bystander, "amq.direct", key)

    rig.amqp.publish(key, {"fail": 1, "after": "100ms"}, exchange="amq.direct")

    daemon.wait_settled("done")
    assert rig.amqp.depth(bystander) == 1


def test_an_error_longer_than_a_frame_is_cut(rig: Rig, daemon):
    rig.publish({"reply": {"outcome": "reject", "error": "é" * FRAME_MAX}})

    [letter] = rig.amqp.take(rig.dead_queue)

    assert letter.headers["leasehold-error"].startswith("ééé")
    assert daemon.metric("reconnects_total") == 0


def test_headers_that_nearly_fill_a_frame_do_not_break_the_connection(rig: Rig, daemon):
    headers = {"padding": "x" * (FRAME_MAX - 200)}
    rig.publish({"name": "wide", "fail": 9}, headers=headers)
    rig.publish({"name": "plain", "fail": 1})

    daemon.wait_settled("done")
    daemon.wait_settled("dead")

    # No frame holds those headers and ours, so they follow the letter as the body of a second.
    letter, annex = rig.amqp.take(rig.dead_queue, 2)
    assert (letter.payload["name"], letter.headers["leasehold-reason"]) == ("wide", "too_large")
    assert annex.payload == headers
    assert daemon.metric("reconnects_total") == 0


def test_an_id_too_long_for_a_message_id_survives_a_retry(rig: Rig):
    job = rig.job(id="${payload.id}", retry={"attempts": 2, "delay": "100ms"})
    daemon = rig.start(rig.config(jobs={"work": job}))
    long_id = "é" * 200 + "\0"

    rig.publish({"id": long_id, "fail": 9})

    daemon.wait_settled("dead")
    assert [run.job["id"] for run in rig.handler.started()] == [long_id] * 2


def test_a_returned_copy_is_not_mistaken_for_a_confirmed_one(rig: Rig):
    """Returns and confirms of two queues interleave, and each must reach its own publish."""
    other = rig.new_queue("other")
    daemon = rig.start(rig.config(jobs={"work": rig.job(), "other": rig.job(queue=other)}))
    for queue in (rig.queue, other):
        rig.amqp.publish(queue, {"reply": REJECT})
        rig.amqp.take(f"{queue}.dead")
    for queue in (rig.queue, other):
        rig.amqp.publish_all(queue, [{"n": n, "gate": "go", "reply": REJECT} for n in range(200)])
    rig.handler.wait_started(2 + 64)

    rig.amqp.delete(rig.dead_queue)
    rig.handler.open("go")

    daemon.wait_settled("dead", 402)
    for queue in (rig.queue, other):
        letters = rig.amqp.take(f"{queue}.dead", 200)
        assert {letter.payload["n"] for letter in letters} == set(range(200))


def test_a_job_is_kept_while_the_broker_refuses_its_copy(rig: Rig):
    rig.amqp.declare(rig.dead_queue, "classic", max_length=1, overflow="reject-publish")
    rig.amqp.publish(rig.dead_queue, {"name": "filler"})
    daemon = rig.start()

    rig.publish({"name": "refused", "reply": REJECT})

    rig.handler.wait_finished()
    holds_for("the job is not settled", lambda: daemon.settled("dead") == 0, 1)
    assert len(rig.handler.started()) == 1
    assert rig.amqp.take(rig.dead_queue)[0].payload["name"] == "filler"
    assert rig.amqp.take(rig.dead_queue)[0].payload["name"] == "refused"


def test_a_job_whose_copy_was_never_confirmed_is_delivered_again(rig: Rig):
    broker = rig.proxy(rig.amqp.url)
    daemon = rig.start(rig.config(amqp={"url": broker.url}))
    rig.publish({"gate": "go", "reply": REJECT}, message_id="m")
    rig.handler.wait_started()

    broker.silence()
    rig.handler.open("go")
    rig.handler.wait_finished()
    holds_for("the job is not settled", lambda: daemon.settled("dead") == 0, 0.5)
    broker.cut()
    broker.restore()

    wait_for("the dead letter", lambda: rig.amqp.depth(rig.dead_queue))
    assert rig.amqp.take(rig.dead_queue)[0].properties.message_id == "m"
