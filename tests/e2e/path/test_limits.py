"""Fleet-wide limits on the jobs that run at once, and on their rate."""

import time

from rig import Daemon, Rig, holds_for, wait_for


def start(rig: Rig, replicas: int, lease: str = "10s", **limit) -> list[Daemon]:
    job = rig.job(limit={"key": "${payload.name}", **limit}, lease=lease, retry={"attempts": 1})
    config = rig.config(jobs={"work": job}, pool={"concurrency": 8})
    return [rig.start(config) for _ in range(replicas)]


def test_three_replicas_share_one_rate_and_another_customer_does_not_wait_for_it(rig: Rig):
    start(rig, 3, rate="10/s")

    sent = time.time()
    rig.amqp.publish_all(rig.queue, [{"name": "busy"}] * 120 + [{"name": "other"}])

    busy = rig.handler.wait_finished(120, "busy", timeout=60)
    starts = sorted(run.started for run in busy)
    # A second's worth may start at once, and the rest at the rate.
    assert all(at - sent >= (number - 9) / 10 for number, at in enumerate(starts))
    assert starts[-1] - starts[0] < 2 * 11
    assert len({run.pid for run in busy}) == 3
    [other] = rig.handler.finished("other")
    assert other.started < starts[60]


def test_a_rate_per_minute_is_spread_over_the_minute(rig: Rig):
    start(rig, 1, rate="120/m")

    sent = time.time()
    rig.amqp.publish_all(rig.queue, [{"name": "busy"}] * 6)

    assert rig.handler.wait_finished(6)[-1].started - sent >= 2


def test_running_is_limited_across_replicas_and_by_key(rig: Rig):
    daemons = start(rig, 2, running=3)
    rig.amqp.publish_all(rig.queue, [{"name": "busy", "gate": "go", "sleep": 0.05}] * 20)
    rig.handler.wait_started(3)

    rig.publish({"name": "other"})

    rig.handler.wait_finished(name="other")
    holds_for("three run", lambda: len(rig.handler.started("busy")) == 3, 0.5)
    assert sum(daemon.metric("jobs_running") for daemon in daemons) == 3
    rig.handler.open("go")
    rig.handler.wait_finished(20, "busy")
    assert rig.handler.most_at_once() == 3 + 1


def test_a_dead_replica_gives_its_share_of_a_limit_back(rig: Rig):
    [doomed] = start(rig, 1, lease="2s", running=1)
    rig.publish({"name": "busy", "gate": "go"})
    rig.handler.wait_started()
    [heir] = start(rig, 1, lease="2s", running=1)

    doomed.kill()
    rig.handler.open("go")

    wait_for("the job to be done", lambda: heir.settled("done"))
