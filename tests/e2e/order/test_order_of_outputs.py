"""What the jobs of a key send reaches the broker in the order of those jobs."""

import sys

import pytest

from rig import holds_for, wait_for, wait_for_count
from rig.refused_event import RefusedEvent
from shared import BATCH_HANDLER, event, events_queue


@pytest.fixture
def events(rig):
    return events_queue(rig)


def configure(rig, publish_to=(), **settings):
    keys = {"id": "${payload.name}", "write": "${payload.key}"}
    work = rig.job(**keys, publish_to=["amq.direct", *publish_to], **settings)
    mail = rig.job(queue=rig.new_queue("mail"))
    queues = {rig.queue: {"ordered": True}}
    return rig.config(queues=queues, locks={"lease": "2s"}, jobs={"work": work, "mail": mail})


def first_arrivals(rig, queue):
    """By key, the numbers of its events in the order in which each came first."""
    numbers = {}
    for message in rig.amqp.take(queue, rig.amqp.depth(queue)):
        key, number = message.payload
        numbers.setdefault(key, {}).setdefault(number)
    return {key: list(found) for key, found in numbers.items()}


def test_an_order_is_announced_as_paid_before_it_is_as_shipped(rig, events):
    daemon = rig.start(configure(rig))
    # Each delay takes a publish of its own, and all of them come before the event.
    jobs, reminders = [], [{"job": "mail", "delay": f"{hours}h"} for hours in range(1, 9)]
    for order in range(100):
        paid = {"enqueue": reminders, "publish": [event(events, [order, "paid"])]}
        shipped = {"publish": [event(events, [order, "shipped"])]}
        jobs.append({"name": f"{order} paid", "key": order, "reply": paid})
        jobs.append({"name": f"{order} shipped", "key": order, "reply": shipped})

    rig.amqp.publish_all(rig.queue, jobs)

    daemon.wait_settled("done", 200, job_name="work")
    assert first_arrivals(rig, events) == {order: ["paid", "shipped"] for order in range(100)}


def test_events_keep_their_order_while_replicas_are_killed(rig, events):
    configure(rig)
    daemons = [rig.start(), rig.start()]
    keys, each = 8, 50
    jobs = [
        {
            "name": f"{key}.{n}",
            "key": key,
            "add": 1,
            "reply": {"publish": [event(events, [key, n])]},
        }
        for n in range(each)
        for key in range(keys)
    ]
    rig.amqp.publish_all(rig.queue, jobs)

    for turn, count in enumerate(range(50, 350, 60)):
        wait_for_count("events", lambda: rig.amqp.depth(events), count, 60, or_more=True)
        daemons[turn % 2].kill()
        daemons[turn % 2] = rig.start()

    wait_for("every job", lambda: all(rig.state(key) == each for key in range(keys)), 120)
    wait_for(
        "no place to be left", lambda: not rig.redis.keys(f"{{{rig.namespace}}}:order:*places")
    )
    assert first_arrivals(rig, events) == {key: list(range(each)) for key in range(keys)}


def test_the_next_job_waits_for_an_event_that_the_broker_refuses_even_through_a_crash(rig):
    refused = RefusedEvent(rig)
    doomed = rig.start(configure(rig, [refused.exchange]))
    first = {"name": "first", "key": "a", "add": 1, "reply": {"publish": [refused.message]}}
    rig.amqp.publish_all(rig.queue, [first, {"name": "next", "key": "a", "add": 1}])
    wait_for("the first job to commit", lambda: rig.state("a"))
    holds_for("the next job waits", lambda: not rig.handler.started("next"), 1)

    refused.redeliver(doomed)

    rig.start().wait_settled("done")
    assert rig.state("a") == 2


def test_all_keys_of_a_batch_wait_for_what_the_batch_sends(rig):
    refused, log, gate = RefusedEvent(rig), rig.folder / "calls", rig.folder / "gate"
    command = [sys.executable, "-IS", str(BATCH_HANDLER), str(log)]
    handler = {"kind": "process", "command": command, "in_flight": 1}
    configure(rig, [refused.exchange], handler=handler, batch={"size": 3, "wait": "1s"})
    doomed = rig.start()
    sending = {"reply": {"publish": [refused.message]}, "gate": str(gate)}
    rig.amqp.publish_all(rig.queue, [{"name": key, "key": key, **sending} for key in "abc"])
    wait_for("the batch", lambda: log.exists() and log.read_text())
    rig.amqp.publish_all(rig.queue, [{"name": f"next {key}", "key": key} for key in "abc"])
    gate.touch()

    def counts():
        return [rig.state(key) for key in "abc"]

    wait_for("the batch to commit", lambda: all(counts()))
    holds_for("the next jobs wait", lambda: counts() == [1, 1, 1], 2)

    refused.redeliver(doomed)

    rig.start()
    wait_for("the next jobs", lambda: counts() == [2, 2, 2])


def test_a_cancel_of_a_job_that_is_done_lets_no_later_event_pass_its_own(rig):
    refused = RefusedEvent(rig)
    daemon = rig.start(configure(rig, [refused.exchange]))
    first = {"name": "first", "key": "a", "reply": {"publish": [refused.message]}}
    rig.amqp.publish_all(rig.queue, [first, {"name": "next", "key": "a"}])
    daemon.wait_metric("jobs_unsettled", 1)

    rig.cli("cancel", "work", "first")

    holds_for("the next job waits", lambda: not rig.handler.started("next"), 1)
