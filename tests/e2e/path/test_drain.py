"""SIGTERM drains: running jobs finish, and nothing is lost or charged an attempt."""

from signal import SIGINT, SIGTERM

import pytest

from rig import Rig, free_port, holds_for, wait_for

# The daemon exits within this many seconds of the drain's deadline, whatever the servers do.
GRACE = 5


def test_a_long_job_finishes_once_under_live_leases_and_heartbeats(rig: Rig):
    config = rig.config(
        amqp={"url": f"{rig.amqp.url}?heartbeat=1"},
        locks={"lease": "2s"},
        jobs={"work": rig.job(write=["key"])},
    )
    first = rig.start(config)
    rig.publish({"name": "long", "sleep": 7, "add": 1})
    rig.handler.wait_started(name="long")

    first.signal(SIGTERM)
    first.wait_metric("queue_prefetch", 0)
    second = rig.start(config)
    rig.publish({"name": "waiter", "add": 1})

    assert first.wait_exit() == 0
    second.wait_settled("done")
    long, waiter = rig.handler.started()
    assert (long.name, waiter.name) == ("long", "waiter")
    assert long.finished <= waiter.started
    assert rig.state("key") == 2
    assert second.stop() == 0
    assert (rig.amqp.depth(rig.queue), len(rig.handler.started())) == (0, 2)


def drain_with_eight_unstarted(rig: Rig, signal):
    daemon = rig.start(rig.config(pool={"concurrency": 2}, queues={rig.queue: {"prefetch": 10}}))
    rig.amqp.publish_all(
        rig.queue, [{"name": n, "gate": "go" if n < 2 else "open"} for n in range(10)]
    )
    rig.handler.open("open")
    rig.handler.wait_started(2)
    daemon.wait_metric("jobs_waiting", 8)
    daemon.signal(signal)
    daemon.wait_metric("draining", 1)
    return daemon


@pytest.mark.parametrize("signal", [SIGTERM, SIGINT], ids=lambda signal: signal.name)
def test_running_jobs_finish_and_unstarted_ones_go_back_in_their_order(rig: Rig, signal):
    daemon = drain_with_eight_unstarted(rig, signal)

    assert (daemon.get("/readyz")[0], daemon.get("/livez")[0]) == (503, 200)
    rig.handler.open("go")
    assert daemon.wait_exit() == 0
    assert len(rig.handler.finished()) == len(rig.handler.started()) == 2
    assert [it.payload["name"] for it in rig.amqp.take(rig.queue, 8)] == list(range(2, 10))


@pytest.mark.parametrize("kind", ["quorum", "classic"])
def test_another_replica_gets_the_unstarted_jobs_while_the_running_ones_go_on(rig: Rig, kind):
    rig.amqp.declare(rig.queue, kind)
    draining = drain_with_eight_unstarted(rig, SIGTERM)

    other = rig.start()
    rig.amqp.publish_all(rig.queue, [{"name": n} for n in range(10, 50)])

    other.wait_settled("done", 48)
    assert draining.is_running()
    rig.handler.open("go")
    assert draining.wait_exit() == 0
    assert other.stop() == 0
    assert sorted((run.name, run.attempt) for run in rig.handler.started()) == [
        (n, 1) for n in range(50)
    ]
    assert rig.amqp.depth(rig.queue) == rig.amqp.depth(rig.dead_queue) == 0


def test_a_job_that_outlasts_the_drain_comes_back_as_attempt_one(rig: Rig):
    job = rig.job(write=["key"], lease="5m", retry={"attempts": 1})
    daemon = rig.start(rig.config(shutdown={"drain": "1s"}, jobs={"work": job}))
    rig.publish({"gate": "go", "ignore_term": True, "add": 1}, message_id="m")
    rig.handler.wait_started()

    assert daemon.stop(timeout=1 + GRACE) == 0

    # The lease is far longer than this test, so the key was released and not left to lapse.
    rig.handler.open("go")
    rig.start().wait_settled("done")
    assert [(run.job["id"], run.attempt) for run in rig.handler.started()] == [("m", 1)] * 2
    assert rig.state("key") == 1


def test_a_second_signal_cuts_the_wait_short(rig: Rig):
    daemon = rig.start(rig.config(shutdown={"drain": "10m"}))
    rig.publish({"gate": "never"})
    rig.handler.wait_started()
    daemon.signal(SIGTERM)
    daemon.wait_unready()
    holds_for("the daemon waits for its job", daemon.is_running, 0.5)

    assert daemon.stop(timeout=GRACE) == 0

    wait_for("the job to be back", lambda: rig.amqp.depth(rig.queue) == 1)


def test_a_job_that_fails_during_the_drain_keeps_its_retry(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"delay": "100ms"})}))
    rig.publish({"gate": "go", "fail": 1})
    rig.handler.wait_started()
    daemon.signal(SIGTERM)
    daemon.wait_unready()

    rig.handler.open("go")

    assert daemon.wait_exit() == 0
    rig.start().wait_settled("done")
    assert [run.attempt for run in rig.handler.started()] == [1, 2]


def test_silent_servers_do_not_hold_up_the_exit(rig: Rig):
    broker, redis = rig.proxy(rig.amqp.url), rig.proxy(rig.redis_url)
    daemon = rig.start(
        rig.config(
            amqp={"url": broker.url},
            redis={"url": redis.url},
            shutdown={"drain": "1s"},
            jobs={"work": rig.job(write=["key"])},
        )
    )
    rig.publish({"gate": "go"})
    rig.handler.wait_started()
    broker.silence()
    redis.silence()
    rig.handler.open("go")

    assert daemon.stop(timeout=1 + GRACE) == 0


def test_with_the_broker_down_the_daemon_is_live_and_unready_and_exits_promptly(rig: Rig):
    nowhere = f"amqp://127.0.0.1:{free_port()}"
    daemon = rig.start(rig.config(amqp={"url": nowhere}), ready=False)

    holds_for("live and unready", lambda: daemon.is_live() and not daemon.is_ready(), 2)

    assert daemon.metric("consumer_up", queue=rig.queue) == 0
    assert daemon.stop(timeout=GRACE) == 0


def test_a_broker_that_never_answers_the_handshake_does_not_hold_up_the_exit(rig: Rig):
    broker = rig.proxy(rig.amqp.url)
    broker.silence()
    daemon = rig.start(rig.config(amqp={"url": broker.url}), ready=False)
    wait_for("a connection", lambda: broker.accepted)

    assert daemon.is_live()
    assert daemon.stop(timeout=GRACE) == 0
