"""Versions of the broker, and kinds of queue that need care or cannot hold jobs."""

from signal import SIGTERM

import pytest

from rig import Rig, holds_for, wait_for_count
from rig.other_version import OtherVersion

SINGLE = {"single_active_consumer": True}


@pytest.mark.parametrize("existing", [None, "classic", "unknown"])
def test_a_classic_queue_is_consumed_on_a_broker_that_refuses_its_ack_timeout(rig: Rig, existing):
    if existing:
        # A long argument hides the kind, as it does not fit into the broker's refusals.
        hidden = {"dead_letter_exchange": "x" * 250} if existing == "unknown" else {}
        rig.amqp.declare(rig.queue, "classic", **hidden)
    broker = rig.cleanup.enter_context(OtherVersion(rig.amqp.url, "4.3.5"))
    daemon = rig.start(
        rig.config(amqp={"url": broker.url}, queues={rig.queue: {"kind": "classic"}})
    )

    rig.amqp.publish_all(rig.queue, [{"fail": 1, "after": "100ms"}] * 300)

    daemon.wait_settled("done", 300)
    assert daemon.metric("reconnects_total") == 0


@pytest.mark.parametrize("name", ["events", "e" * 200], ids=["short", "long"])
def test_a_stream_is_refused_by_name_and_other_queues_go_on(rig: Rig, name):
    stream = rig.new_queue(name)
    rig.amqp.declare(stream, "stream")
    config = rig.config(jobs={"work": rig.job(), "other": rig.job(queue=stream)})

    daemon = rig.start(config, ready=False)

    daemon.wait_log("is a stream, which would skip jobs", queue=stream)
    daemon.wait_metric("consumer_up", 1, queue=rig.queue)
    assert (daemon.is_ready(), rig.amqp.consumers(stream)) == (False, 0)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_only_one_replica_works_on_a_queue_with_a_single_active_consumer(rig: Rig, kind):
    rig.amqp.declare(rig.queue, kind, **SINGLE)
    config = rig.config(pool={"concurrency": 2}, jobs={"work": rig.job(write=["${payload.key}"])})
    active, standby = rig.start(config), rig.start(config)

    # Jobs that wait for one key, and then fast ones: on another queue both would widen the window.
    waiting = [{"key": "hot", "sleep": 0.05}] * 30
    rig.amqp.publish_all(rig.queue, waiting + [{"key": n} for n in range(500)])

    wait_for_count("done jobs", lambda: active.settled("done") + standby.settled("done"), 530, 90)
    assert standby.settled("done") == 0
    assert rig.handler.most_at_once() <= 2


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_the_standby_starts_only_when_the_active_replica_has_drained(rig: Rig, kind):
    rig.amqp.declare(rig.queue, kind, **SINGLE)
    config = rig.config(pool={"concurrency": 1})
    active, standby = rig.start(config), rig.start(config)
    rig.amqp.publish_all(
        rig.queue, [{"name": "first", "gate": "go"}, *({"name": n} for n in range(9))]
    )
    rig.handler.wait_started()

    active.signal(SIGTERM)

    active.wait_unready()
    holds_for("no second job starts", lambda: len(rig.handler.started()) == 1, 1.5)
    rig.handler.open("go")
    assert active.wait_exit() == 0
    standby.wait_settled("done", 9)
    assert len(rig.handler.started()) == 10


def test_a_pause_stops_a_single_active_consumer_and_does_not_move_it(rig: Rig):
    rig.amqp.declare(rig.queue, "quorum", **SINGLE)
    active, standby = rig.start(), rig.start()
    rig.cli("pause", rig.queue)

    rig.amqp.publish_all(rig.queue, [{}] * 20)

    holds_for("no job starts", lambda: not rig.handler.started(), 1)
    rig.cli("resume", rig.queue)
    active.wait_settled("done", 20)
    assert standby.settled("done") == 0
