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
    wait_for("intake to stop", lambda: rig.amqp.consumers(rig.queue) == 0)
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


@pytest.mark.parametrize("signal", [SIGTERM, SIGINT], ids=lambda signal: signal.name)
def test_unstarted_jobs_go_back_at_once_while_running_ones_finish(rig: Rig, signal):
    daemon = rig.start(rig.config(pool={"concurrency": 2}, queues={rig.queue: {"prefetch": 10}}))
    rig.amqp.publish_all(rig.queue, [{"gate": "go"}] * 10)
    rig.handler.wait_started(2)
    daemon.wait_metric("jobs_waiting", 8)

    daemon.signal(signal)

    wait_for("eight jobs back in the queue", lambda: rig.amqp.depth(rig.queue) == 8)
    assert (daemon.get("/readyz")[0], daemon.get("/livez")[0]) == (503, 200)
    assert daemon.metric("draining") == 1
    rig.handler.open("go")
    assert daemon.wait_exit() == 0
    assert len(rig.handler.finished()) == len(rig.handler.started()) == 2
    assert rig.amqp.depth(rig.queue) == 8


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
