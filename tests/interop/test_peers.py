"""Celery's and Dramatiq's real clients, against the configs of docs/producers.md."""

import dramatiq
from celery import Celery
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from kombu import Queue

from rig import Rig, published


def celery_app(rig: Rig) -> Celery:
    app = Celery(broker=rig.amqp.url.removesuffix("%2f"), set_as_current=False)
    app.conf.task_default_queue = rig.queue
    app.conf.broker_transport_options = {"confirm_publish": True}
    rig.cleanup.callback(app.close)
    return app


def delete_exchange(rig: Rig) -> None:
    with rig.amqp.channel() as channel:
        channel.exchange_delete(rig.queue)


def test_celery_tasks_are_routed_keyed_and_deduplicated(rig: Rig):
    app = celery_app(rig)
    rig.cleanup.callback(delete_exchange, rig)
    task = app.send_task("billing.charge", (42,), {"amount": 5})
    app.send_task("billing.charge", (42,), {"amount": 5}, task_id=task.id)
    app.send_task("billing.refund", (42,))

    daemon = rig.start(published.producer(rig, "Celery"))

    daemon.wait_settled("duplicate", job_name="charge")
    daemon.wait_settled("done", job_name="other")
    [run] = [run for run in rig.handler.started() if run.job["job"] == "charge"]
    assert (run.job["id"], run.job["keys"]["write"]) == (f"{task.id}:0", ["account:42"])
    assert run.payload[:2] == [[42], {"amount": 5}]


def test_celery_can_send_to_a_queue_that_leasehold_declared_and_its_eta_is_ignored(rig: Rig):
    daemon = rig.start(published.producer(rig, "Celery"))
    app = celery_app(rig)
    app.conf.task_queues = [Queue(rig.queue, no_declare=True)]

    app.send_task("billing.charge", (42,), countdown=3600, exchange="", routing_key=rig.queue)

    daemon.wait_settled("done", job_name="charge")
    assert rig.handler.started()[0].job["headers"]["eta"]


def test_dramatiq_messages_are_routed_keyed_and_deduplicated(rig: Rig):
    broker = RabbitmqBroker(url=rig.amqp.url, confirm_delivery=True)
    for side_queue in ("DQ", "XQ"):
        rig.cleanup.callback(rig.amqp.delete, f"{rig.queue}.{side_queue}")
    rig.cleanup.callback(broker.close)
    charge, refund = (
        dramatiq.actor(lambda *_, **__: None, actor_name=name, queue_name=rig.queue, broker=broker)
        for name in ("charge", "refund")
    )
    message = charge.send(42, amount=5)
    broker.enqueue(message)
    refund.send(42)

    daemon = rig.start(published.producer(rig, "Dramatiq"))

    daemon.wait_settled("duplicate", job_name="charge")
    daemon.wait_settled("done", job_name="other")
    [run] = [run for run in rig.handler.started() if run.job["job"] == "charge"]
    assert (run.job["id"], run.job["keys"]["write"]) == (message.message_id, ["account:42"])
    assert run.payload["kwargs"] == {"amount": 5}
