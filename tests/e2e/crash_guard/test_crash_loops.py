"""A job that keeps killing the daemon reaches the dead letters, and takes no other with it."""

import pytest

from rig import Daemon, Rig, wait_for

A_FEW = 8
NEIGHBOURS = 30

on_both_kinds = pytest.mark.parametrize("kind", ["classic", "quorum"])
with_and_without_redis = pytest.mark.parametrize("redis", [True, False], ids=["redis", "no-redis"])


def configure(rig: Rig, kind: str, redis: bool) -> None:
    """The retry settings are the defaults, so the guard cannot lean on a low `attempts`."""
    rig.amqp.declare(rig.queue, kind)
    if redis:
        rig.config(jobs={"work": rig.job(write=["key:${payload.name}"], lease="1s")})
    else:
        rig.config(redis=None)


def supervise(rig: Rig, what: str, condition) -> int:
    """Restarts the daemon whenever it dies, until `condition`; returns how often it died."""
    daemons: list[Daemon] = [rig.start(ready=False)]

    def step() -> bool:
        if not daemons[-1].is_running():
            assert len(daemons) <= 3 * A_FEW, "the crash loop does not end"
            daemons.append(rig.start(ready=False))
        return condition()

    wait_for(what, step, timeout=150, every=0.1)
    return len(daemons) - 1


@on_both_kinds
@with_and_without_redis
def test_a_job_that_kills_the_daemon_is_dead_lettered_and_its_neighbours_finish(
    rig: Rig, kind, redis
):
    configure(rig, kind, redis)
    # The neighbours are slower than the killer, so they are running whenever it strikes.
    jobs = [{"name": n, "sleep": 0.25} for n in range(NEIGHBOURS)]
    jobs.insert(NEIGHBOURS // 2, {"name": "killer", "sleep": 0.05, "kill_daemon": True})
    for job in jobs:
        rig.publish(job, message_id=f"m-{job['name']}")

    def settled() -> bool:
        finished = {run.name for run in rig.handler.finished()}
        return len(finished) == NEIGHBOURS and rig.amqp.depth(rig.dead_queue) > 0

    crashes = supervise(rig, "the dead letter and every neighbour", settled)

    assert crashes <= A_FEW
    [letter] = rig.cli_json("dead", "list", rig.queue, "--json")
    assert (letter["payload"]["name"], letter["reason"]) == ("killer", "crashed")
    assert {run.attempt for run in rig.handler.started() if run.name != "killer"} == {1}


@on_both_kinds
@with_and_without_redis
def test_one_crash_makes_nobody_a_suspect(rig: Rig, kind, redis):
    configure(rig, kind, redis)
    daemon = rig.start()
    rig.amqp.publish_all(rig.queue, [{"name": n, "gate": "go"} for n in range(10)])
    rig.handler.wait_started(10)

    daemon.kill()
    daemon = rig.start()

    # All ten run together again, which suspects would not.
    assert {run.attempt for run in rig.handler.wait_started(20)} == {1}
    rig.handler.open("go")
    daemon.wait_settled("done", 10)


def test_a_queue_with_a_low_delivery_limit_and_no_dead_letter_exchange_drops_no_job(rig: Rig):
    rig.amqp.declare(rig.queue, delivery_limit=4)
    queues = {rig.queue: {"prefetch": 10}}
    rig.config(jobs={"work": rig.job(concurrency=1)}, queues=queues, shutdown={"drain": "0s"})
    rig.amqp.publish_all(rig.queue, [{"name": n, "gate": "go"} for n in range(5)])
    for runs in range(1, 7):
        daemon = rig.start()
        rig.handler.wait_started(runs, timeout=10)
        assert daemon.stop() == 0

    rig.handler.open("go")
    rig.start().wait_settled("done", 5)
