"""Unchanged Dramatiq actors, under the config that `init --dramatiq` writes."""

import os
import subprocess
import sys
import time
from collections import Counter

import dramatiq
import pytest
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits.backends import RedisBackend as Barriers
from dramatiq.results import ResultFailure, Results
from dramatiq.results.backends import RedisBackend

from rig import wait_for

PATIENCE_MS = 30_000
LOCK = "account:${payload.kwargs.account ?? payload.args[0]}"


@pytest.fixture(scope="module")
def daemon(shared_project):
    shared_project.init("--dramatiq", "actors")
    return shared_project.start(
        redis={"url": shared_project.rig.redis_url},
        handlers={"dramatiq": {"processes": 2}},
        defaults={"remember": "1h"},
        jobs={
            "deposit": {"write": [LOCK]},
            "outlast": {"timeout": "2s"},
            "outlast_with_limit": {"timeout": "2s"},
        },
    )


@pytest.fixture(scope="module")
def broker(shared_project, daemon):
    rig = shared_project.rig
    broker = RabbitmqBroker(url=rig.amqp.url, confirm_delivery=True)
    results = RedisBackend(url=rig.redis_url, namespace=shared_project.env["APP_PREFIX"])
    broker.add_middleware(Results(backend=results))
    broker.add_middleware(GroupCallbacks(Barriers(url=rig.redis_url), barrier_ttl=60_000))
    dramatiq.set_broker(broker)
    yield broker
    broker.close()


@pytest.fixture
def message(shared_project, broker):
    queue = shared_project.rig.queue
    return lambda actor, *args, **kwargs: dramatiq.Message(queue, actor, args, kwargs, {})


def result(sent):
    return sent.get_result(block=True, timeout=PATIENCE_MS)


def dead_error(project):
    [letter] = project.rig.amqp.take(project.rig.dead_queue)
    return letter.headers["leasehold-error"]


def test_middleware_sees_the_boot_and_each_message(shared_project, broker, message):
    sent = broker.enqueue(message("add", 1, 2))

    assert result(sent) == 3
    wait_for("the hooks", lambda: shared_project.notes(sent.message_id) == ["process", "ack"])
    assert set(shared_project.notes("middleware")) == {"process_boot", "worker_boot"}


def test_pipelines_and_groups_give_their_results(shared_project, message):
    assert result((message("add", 1, 2) | message("add", 10) | message("add", 100)).run()) == 113

    group = dramatiq.group(message("add", n, n) for n in range(100))
    group.add_completion_callback(message("record", "group"))
    results = group.run().get_results(block=True, timeout=PATIENCE_MS)
    assert list(results) == [2 * n for n in range(100)]
    assert wait_for("the callback", lambda: shared_project.notes("group")) == ["ran"]


def test_a_delayed_message_waits_in_the_broker(shared_project, broker, message):
    rig, start = shared_project.rig, time.time()
    # A short delay can be over before the test has looked.
    broker.enqueue(message("now"), delay=3_600_000)
    sent = broker.enqueue(message("now"), delay=2000)

    wait_for("a delay queue to hold it", lambda: rig.amqp.delayed(f"{rig.queue}.DQ"))
    assert result(sent) >= start + 1.999


def test_an_actor_that_fails_for_good_is_a_dead_letter(shared_project, broker, message):
    sent = broker.enqueue(message("fail", "no stock"))

    with pytest.raises(ResultFailure, match="no stock"):
        result(sent)
    error = dead_error(shared_project)
    assert "in fail" in error and "ValueError: no stock" in error
    # Each retry is acked twice: when it is sent, and when it leaves the delay queue.
    hooks = Counter(process=3, ack=4, nack=1)
    wait_for("the hooks", lambda: Counter(shared_project.notes(sent.message_id)) == hooks)


def test_retried_and_delayed_messages_are_locked_and_commit_once(
    shared_project, daemon, broker, message
):
    for n in range(30):
        deposit = message("deposit", "a", 5, fail_first=n % 3 == 0)
        broker.enqueue(deposit, delay=100 if n % 2 else None)

    daemon.wait_settled("done", 40, job_name="deposit")
    assert shared_project.rig.state("account:a") == 150


def test_a_retry_that_cannot_be_sent_is_made_by_the_daemon(shared_project, daemon, broker, message):
    sent = broker.enqueue(message("fails_once", "unsent").copy(options={"refuse_to_send": True}))

    assert result(sent) == "second time"
    daemon.wait_settled("done", job_name="fails_once")
    assert daemon.settled("retried", job_name="fails_once") == 1
    assert shared_project.notes("unsent") == ["ran"] * 2


@pytest.mark.parametrize("successor", ["pipeline", "callback", "group callback", "own middleware"])
def test_an_actor_whose_successor_cannot_be_sent_is_a_dead_letter(
    shared_project, broker, message, successor
):
    first = message("record", successor)
    refused = message("record", "never").copy(options={"refuse_to_send": True})
    if successor == "pipeline":
        (first | refused).run()
    elif successor == "group callback":
        group = dramatiq.group([first])
        group.add_completion_callback(refused)
        group.run()
    else:
        option = "on_success" if successor == "callback" else "send_from_a_hook"
        broker.enqueue(first.copy(options={option: "of_a_later_version"}))

    assert "could not be sent" in dead_error(shared_project)
    assert shared_project.notes(successor) == ["ran"]


def test_errors_that_lose_no_message_fail_no_job(daemon, broker, message):
    broker.enqueue(message("does_without_its_message").copy(options={"break_a_hook": True}))
    daemon.wait_settled("done", job_name="does_without_its_message")


def test_a_time_limit_is_raised_inside_the_actor(broker, message):
    assert (
        result(broker.enqueue(message("tidies_up").copy(options={"time_limit": 100}))) == "tidied"
    )


def test_a_time_limit_replaces_the_jobs_timeout(broker, message):
    sent = [
        broker.enqueue(message("outlast", 3).copy(options={"time_limit": 60_000})),
        broker.enqueue(message("outlast", 3).copy(options={"time_limit": float("inf")})),
        broker.enqueue(message("outlast_with_limit", 3)),
    ]
    assert [result(each) for each in sent] == ["finished"] * 3


def test_an_unknown_actor_and_a_broken_message_are_dead_letters(shared_project, broker, message):
    broker.enqueue(message("of_a_later_version"))
    assert "of_a_later_version" in dead_error(shared_project)

    shared_project.rig.publish({"message_id": "m-1"})
    assert "Dramatiq cannot take this message" in dead_error(shared_project)


def test_leasehold_and_dramatiqs_worker_share_a_queue(shared_project, daemon, message):
    rig, before = shared_project.rig, daemon.settled("done", job_name="add")
    command = [sys.executable, "-m", "dramatiq", "actors", "--processes=1", "--threads=1"]
    with subprocess.Popen(command, cwd=rig.folder, env=os.environ | shared_project.env) as worker:
        try:
            # Only Dramatiq's worker can run this while the queue is paused.
            rig.cli("pause", rig.queue, config=shared_project.config)
            daemon.wait_metric("queue_prefetch", 0, queue=rig.queue)
            assert result(dramatiq.get_broker().enqueue(message("add", 1, 1))) == 2
            rig.cli("resume", rig.queue, config=shared_project.config)
            wait_for("both to consume", lambda: daemon.metric("queue_prefetch", queue=rig.queue))
            pipelines = [
                (message("add", n, 0) | message("add", 1)).run(delay=50) for n in range(40)
            ]
            assert [result(pipeline) for pipeline in pipelines] == list(range(1, 41))
        finally:
            worker.terminate()
    assert 0 < daemon.settled("done", job_name="add") - before < 80
