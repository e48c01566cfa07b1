"""`debounce`: of a burst of jobs on a key, only the last runs."""

import itertools
import time

import pytest

from rig import wait_for


def configure(rig, ordered=False, **debounce):
    job = rig.job(write="${payload.name}", debounce={"key": "${payload.name}", **debounce})
    # A window that is resized can have a job redelivered, which then runs beside the last.
    queue = {"ordered": ordered, "prefetch": 200}
    return rig.config(jobs={"work": job}, queues={rig.queue: queue})


def ran(rig):
    return sorted((run.name, run.payload["n"]) for run in rig.handler.started())


@pytest.mark.parametrize(("replicas", "ordered"), [(1, False), (2, True)])
def test_only_the_last_job_of_each_key_runs(rig, replicas, ordered):
    config = configure(rig, ordered, quiet="6s")
    daemons = [rig.start(config) for _ in range(replicas)]
    rig.amqp.publish_all(rig.queue, [{"name": f"doc{n % 4}", "n": n} for n in range(1000)])

    def settled(outcome):
        return sum(daemon.settled(outcome) for daemon in daemons)

    wait_for("all to end", lambda: settled("done") + settled("superseded") == 1000, 90)
    assert ran(rig) == [(f"doc{n % 4}", n) for n in range(996, 1000)]
    assert all(rig.redis.ttl(key) != -1 for key in rig.redis.keys(f"*{rig.namespace}*:debounce*"))


def test_a_job_waits_for_quiet_and_a_later_one_starts_a_new_burst(rig):
    rig.start(configure(rig, quiet="500ms"))
    for n in (1, 2):
        sent = time.time()
        rig.publish({"name": "doc", "n": n})
        assert rig.handler.wait_started(n)[-1].started >= sent + 0.5


def test_a_stream_that_never_rests_still_runs_its_latest_job(rig):
    rig.start(configure(rig, quiet="1s", at_most="1s"))
    numbers = itertools.count()

    def send_and_count():
        rig.publish({"name": "doc", "n": next(numbers)})
        return len(rig.handler.started()) >= 2

    wait_for("two runs", send_and_count)
    rig.publish({"name": "doc", "n": -1})
    wait_for("the last", lambda: ("doc", -1) in ran(rig))


def test_an_old_job_that_comes_again_does_not_supersede_the_last(rig):
    rig.amqp.declare(rig.queue)
    with rig.amqp.channel() as crashing:
        rig.publish({"name": "doc", "n": 1})
        wait_for("a delivery", lambda: crashing.basic_get(rig.queue)[0])
        daemon = rig.start(configure(rig, quiet="4s"))
        rig.publish({"name": "doc", "n": 2}, message_id="two", timestamp=2000)
        rig.publish({"name": "doc", "n": 3}, message_id="three", timestamp=3000)
        counted = f"{{{rig.namespace}}}:debounced:*"
        wait_for("both to be counted", lambda: len(rig.redis.keys(counted)) == 2)
    # From a producer in doubt, and from one that was held up.
    rig.publish({"name": "doc", "n": 2}, message_id="two")
    rig.publish({"name": "doc", "n": 0}, timestamp=1000)

    wait_for("all to end", lambda: daemon.settled("done") + daemon.settled("superseded") == 5)
    assert [run for run in ran(rig) if run[1] >= 2] == [("doc", 3)]


def test_jobs_wait_through_an_outage_of_redis(rig):
    redis = rig.private_redis()
    daemon = rig.start(configure(rig, quiet="3s"))
    redis.kill()
    daemon.wait_unready()
    rig.amqp.publish_all(rig.queue, [{"name": "doc", "n": n} for n in range(20)])
    wait_for("them to arrive", lambda: daemon.metric("held_bytes"))
    redis.start()
    wait_for("all to end", lambda: daemon.settled("done") + daemon.settled("superseded") == 20)
    assert ("doc", 19) in ran(rig)


@pytest.mark.parametrize("ordered", [False, True])
def test_the_last_job_can_be_run_before_it_is_quiet(rig, ordered):
    daemon = rig.start(configure(rig, ordered, quiet="1h"))
    for n in (1, 2):
        rig.publish({"name": "doc", "n": n})
        daemon.wait_settled("deferred", n)

    rig.cli("delayed", "run", rig.queue)

    daemon.wait_settled("done")
    daemon.wait_settled("superseded")
    assert ran(rig) == [("doc", 2)]
