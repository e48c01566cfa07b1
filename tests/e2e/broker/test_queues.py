"""Queues that exist are used as they are; missing ones are declared as the config says."""

import pytest

from rig import Rig, wait_for


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("classic", {}),
        ("classic", {"max_priority": 9, "message_ttl": 600_000, "max_length": 1000}),
        ("classic", {"single_active_consumer": True}),
        ("quorum", {}),
        ("quorum", {"delivery_limit": 1, "dead_letter_exchange": "amq.fanout"}),
    ],
    ids=["classic", "classic-priority", "classic-single", "quorum", "quorum-limited"],
)
def test_an_existing_queue_is_consumed_whatever_its_arguments(rig: Rig, kind, arguments):
    rig.amqp.declare(rig.queue, kind, **arguments)
    rig.amqp.publish_all(rig.queue, [{"fail": 2}, {"fail": 9}])

    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"attempts": 3, "delay": "100ms"})}))

    daemon.wait_settled("done")
    daemon.wait_settled("dead")
    assert rig.amqp.depth(rig.dead_queue) == 1
    rig.amqp.declare(rig.queue, kind, **arguments)  # Its owner's declare still matches.


def test_a_missing_queue_is_declared_as_a_quorum_queue_that_dead_letters(rig: Rig):
    assert rig.start().stop() == 0
    rig.publish({"n": 1})

    with rig.amqp.channel() as channel:
        method, _, _ = channel.basic_get(rig.queue)
        channel.basic_nack(method.delivery_tag, requeue=True)
        method, properties, _ = wait_for(
            "a redelivery", lambda: (got := channel.basic_get(rig.queue))[0] and got
        )
        channel.basic_reject(method.delivery_tag, requeue=False)

    assert "x-delivery-count" in properties.headers or "x-acquired-count" in properties.headers
    [letter] = wait_for("the letter", lambda: rig.cli_json("dead", "list", rig.queue, "--json"))
    assert letter["payload"] == {"n": 1}


def test_kind_and_arguments_apply_to_a_queue_that_is_declared(rig: Rig):
    # Only a classic queue takes x-max-priority.
    queue = {"kind": "classic", "arguments": {"x-max-priority": 5}, "prefetch": 1}
    assert rig.start(rig.config(queues={rig.queue: queue})).stop() == 0

    for priority in (1, 5, 3):
        rig.publish({"name": priority}, priority=priority)
    rig.start()

    assert [run.name for run in rig.handler.wait_finished(3)] == [5, 3, 1]


def test_arguments_that_the_broker_refuses_are_reported(rig: Rig):
    config = rig.config(queues={rig.queue: {"arguments": {"x-max-length": "plenty"}}})

    daemon = rig.start(config, ready=False)

    daemon.wait_log("x-max-length")
    assert (daemon.is_live(), daemon.is_ready()) == (True, False)


def test_bindings_bring_messages_from_exchanges(rig: Rig):
    bindings = [
        {"exchange": "amq.topic", "routing_key": f"{rig.namespace}.*.paid"},
        {"exchange": "amq.direct", "routing_key": rig.namespace},
    ]
    rig.start(rig.config(queues={rig.queue: {"bindings": bindings}}))

    rig.amqp.publish(f"{rig.namespace}.order.paid", {}, exchange="amq.topic")
    rig.amqp.publish(rig.namespace, {}, exchange="amq.direct")

    keys = {run.job["routing_key"] for run in rig.handler.wait_finished(2)}
    assert keys == {f"{rig.namespace}.order.paid", rig.namespace}


def test_a_binding_waits_for_its_exchange_and_other_queues_do_not(rig: Rig):
    exchange, other = f"{rig.namespace}-events", rig.new_queue("other")
    config = rig.config(
        queues={rig.queue: {"bindings": [{"exchange": exchange}]}},
        jobs={"work": rig.job(), "other": rig.job(queue=other)},
    )
    daemon = rig.start(config, ready=False)
    daemon.wait_log(exchange)
    daemon.wait_metric("consumer_up", 1, queue=other)
    assert not daemon.is_ready()

    with rig.amqp.channel() as channel:
        channel.exchange_declare(exchange, "fanout", auto_delete=True)

    daemon.wait_ready()
    rig.amqp.publish("", {}, exchange=exchange)
    daemon.wait_settled("done", job_name="work")


def test_a_timeout_beyond_the_brokers_is_warned_of_with_the_command_that_mends_it(rig: Rig):
    rig.amqp.declare(rig.queue)

    daemon = rig.start(rig.config(jobs={"work": rig.job(timeout="2h")}))

    warning = daemon.wait_log("consumer_timeout", level="WARN", queue=rig.queue)
    assert "rabbitmqctl" in warning["message"]
