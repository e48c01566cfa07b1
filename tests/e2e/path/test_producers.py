"""Messages shaped like common producers' are served by the configs of docs/producers.md."""

import pytest

from rig import Rig, published

CHARGE = {"chargeId": "c-1", "account": 42}
UUID = "7b0c6f0e-3c1b-4b58-9d0a-0e1f2a3b4c5d"


def spring(kind):
    headers = {"__TypeId__": f"com.example.billing.{kind}"}
    return CHARGE, {"headers": headers, "content_type": "application/json"}


def masstransit(kind):
    types = [f"urn:message:Billing.Contracts:{name}" for name in (kind, f"I{kind}")]
    body = {"messageId": UUID, "messageType": types, "message": CHARGE, "headers": {}}
    return body, {"content_type": "application/vnd.masstransit+json"}


def nservicebus(kind):
    assembly = "Shop, Version=1.0.0.0, Culture=neutral, PublicKeyToken=null"
    types = f"Shop.{kind}, {assembly};Shop.I{kind}, {assembly}"
    headers = {"NServiceBus.EnclosedMessageTypes": types, "NServiceBus.MessageId": UUID}
    return b'\xef\xbb\xbf{"Account": 42}', {"headers": headers, "type": f"Shop.{kind}"}


def celery(kind, retries=0):
    headers = {"task": f"billing.{kind.lower()}", "id": UUID, "retries": retries}
    return [[], {"account": 42}, {}], {"headers": headers}


def symfony(kind):
    return CHARGE, {"headers": {"type": f"App\\Message\\{kind}"}}


def laravel(kind):
    name = f"App\\Jobs\\{kind}"
    data = {"commandName": name, "command": f'O:15:"{name}":1:{{s:10:"\0*\0account";i:42;}}'}
    body = {"uuid": UUID, "displayName": name, "maxTries": None, "data": data}
    return body, {"headers": {"laravel": {"attempts": 0}}}


def nest(kind):
    return {"pattern": kind.lower(), "data": CHARGE}, {}


def cloudevents(kind):
    event = {"specversion": "1.0", "type": f"com.example.{kind.lower()}.requested"}
    body = {**event, "source": "/shop", "id": "1", "data": CHARGE}
    return body, {"content_type": "application/cloudevents+json"}


SHAPES = {
    "Spring AMQP": (spring, "c-1", "account:42"),
    "MassTransit": (masstransit, UUID, "account:42"),
    "NServiceBus": (nservicebus, UUID, "account:42"),
    "Celery": (celery, f"{UUID}:0", "account:42"),
    "Symfony Messenger": (symfony, "c-1", "account:42"),
    "Laravel": (laravel, UUID, "class:App\\Jobs\\Charge"),
    "NestJS": (nest, "c-1", "account:42"),
    "CloudEvents": (cloudevents, "/shop 1", "account:42"),
}


def the_one_charge(rig: Rig, daemon):
    daemon.wait_settled("duplicate", job_name="charge")
    daemon.wait_settled("done", job_name="other")
    [job] = [run.job for run in rig.handler.started() if run.job["job"] == "charge"]
    return job["id"], job["keys"]["write"]


@pytest.mark.parametrize("producer", SHAPES)
def test_a_producers_messages_are_routed_keyed_and_deduplicated(rig: Rig, producer):
    message, job_id, key = SHAPES[producer]
    daemon = rig.start(published.producer(rig, producer))

    for kind in ("Charge", "Charge", "Refund"):
        body, properties = message(kind)
        rig.publish(body, **properties)

    assert the_one_charge(rig, daemon) == (job_id, [key])


def test_a_celery_task_that_retries_itself_is_no_duplicate(rig: Rig):
    daemon = rig.start(published.producer(rig, "Celery"))

    for retries in (0, 1, 2):
        body, properties = celery("Charge", retries)
        rig.publish(body, **properties)

    daemon.wait_settled("done", 3, job_name="charge")


def test_a_plain_clients_messages_are_routed_by_their_routing_key(rig: Rig):
    daemon = rig.start(published.producer(rig, "pika and amqplib"))

    for key in ("billing.charge", "billing.charge", "billing.refund"):
        body = {"charge_id": "c-1", "account": 42}
        rig.amqp.publish(key, body, exchange="amq.topic", delivery_mode=1)

    assert the_one_charge(rig, daemon) == ("c-1", ["account:42"])


@pytest.mark.parametrize("producer", published.producers())
def test_each_documented_config_is_valid_as_it_stands(rig: Rig, producer):
    rig.cli("check", config=published.producers()[producer])
