"""Waiters fill neither the pool nor the prefetch window."""

import itertools
import statistics
import time

from rig import Daemon, Rig, wait_for


def start(rig: Rig, prefetch: int | str = "auto", **settings) -> Daemon:
    job = rig.job(write=["${payload.key}"], retry={"attempts": 1}, **settings)
    queues = {rig.queue: {"prefetch": prefetch}}
    return rig.start(rig.config(jobs={"work": job}, queues=queues, pool={"concurrency": 8}))


def hot(count: int, seconds: float) -> list[dict]:
    return [{"name": "hot", "key": "hot", "sleep": seconds, "add": 1}] * count


def pauses(rig: Rig) -> list[float]:
    """The times for which the hot key stood idle."""
    runs = rig.handler.finished("hot")
    return [later.started - earlier.finished for earlier, later in itertools.pairwise(runs)]


def test_cold_jobs_get_past_thousands_on_a_hot_key_which_keeps_running(rig: Rig):
    rig.amqp.declare(rig.queue)
    cold = [{"name": "cold", "key": f"cold-{n}"} for n in range(20)]
    rig.amqp.publish_all(rig.queue, hot(3000, 1) + cold)

    began = time.time()
    daemon = start(rig)

    ended = rig.handler.wait_finished(20, "cold", timeout=120)[-1].finished
    print(f"the cold jobs took {ended - began:.1f} s")
    rig.handler.wait_finished(len(rig.handler.finished("hot")) + 12, "hot")
    assert statistics.mean(pauses(rig)) < 0.25
    assert daemon.settled("dead") == 0


def test_a_backlog_costs_few_republishes_and_leaves_its_key_busy(rig: Rig):
    daemons = [start(rig, prefetch=16) for _ in range(2)]

    rig.amqp.publish_all(rig.queue, hot(300, 0.05))

    wait_for("the backlog", lambda: rig.state("hot") == 300, timeout=90)
    assert 0 < sum(daemon.settled("deferred") for daemon in daemons) < 4 * 300
    assert sum(pauses(rig)) < 300 * 0.05
    assert (rig.handler.most_at_once(), len(rig.handler.started())) == (1, 300)


def test_a_stuck_key_does_not_set_its_backlog_churning(rig: Rig):
    daemon = start(rig, prefetch=16)
    rig.publish({"key": "hot", "gate": "go"})
    rig.handler.wait_started()

    rig.amqp.publish_all(rig.queue, [*hot(200, 0), {"name": "clock", "key": "cold", "sleep": 6}])

    rig.handler.wait_finished(name="clock")
    assert 150 < daemon.settled("deferred") < 4 * 200
    rig.handler.open("go")
    wait_for("the backlog", lambda: rig.state("hot") == 200, timeout=90)


def test_a_modest_backlog_is_held_and_does_not_block_other_keys(rig: Rig):
    daemon = start(rig)
    rig.publish({"key": "hot", "gate": "go"})
    rig.handler.wait_started()

    backlog = hot(300, 0)
    rig.amqp.publish_all(rig.queue, [*backlog, {"name": "cold", "key": "cold"}])

    rig.handler.wait_finished(name="cold")
    rig.handler.open("go")
    daemon.wait_settled("done", 302)
    assert daemon.settled("deferred") == 0


def test_past_max_wait_a_job_waits_in_the_broker_and_spends_no_attempt(rig: Rig):
    daemon = start(rig, max_wait="300ms")
    rig.publish({"key": "k", "gate": "go"})
    rig.handler.wait_started()

    rig.publish({"name": "waiter", "key": "k"})

    wait_for("a deferral", lambda: daemon.settled("deferred"))
    rig.handler.open("go")
    assert [run.attempt for run in rig.handler.wait_finished(name="waiter")] == [1]
