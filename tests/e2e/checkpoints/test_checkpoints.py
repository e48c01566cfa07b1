"""A job goes on from its last checkpoint, and a job that is sent anew does not."""

import json
import os
import signal
import sys
import time
from itertools import takewhile

import pytest

from rig import Rig, wait_for
from rig.endpoint import Answer, Endpoint
from stepping import DEFER, DONE, Stepper

SHORT_LEASE = {"locks": {"lease": "5s"}}


@pytest.fixture
def stepper(rig: Rig):
    return Stepper(rig)


def error_of_dead_letter(rig):
    [letter] = rig.amqp.take(rig.dead_queue)
    return letter.headers["leasehold-error"]


def test_each_kind_of_later_run_has_the_last_checkpoint_and_done_removes_it(rig: Rig, stepper):
    daemon = stepper.start()
    rig.publish({"id": "a"})
    assert "checkpoint" not in stepper.run("a")

    stepper.step("a", DEFER | {"checkpoint": {"row": 10**30}})
    assert stepper.run("a", 2)["checkpoint"] == {"row": 10**30}
    stepper.step("a", {"outcome": "retry", "checkpoint": 0})
    assert stepper.run("a", 3)["checkpoint"] == 0
    stepper.step("a", [{"checkpoint": 1}, {"checkpoint": 2}, {"outcome": "unavailable"}])
    assert stepper.run("a", 4)["checkpoint"] == 2
    stepper.step("a", DEFER)
    assert stepper.run("a", 5)["checkpoint"] == 2
    stepper.step("a", [{"checkpoint": 3}, {"outcome": "reject"}])
    daemon.wait_settled("dead")
    rig.cli("dead", "replay", rig.queue)
    assert stepper.run("a", 6)["checkpoint"] == 3

    stepper.step("a", DONE)
    daemon.wait_settled("done")
    assert rig.redis.keys(f"{{{rig.namespace}}}:checkpoints:*") == []
    assert rig.redis.zcard(f"{{{rig.namespace}}}:expiries") == 0


@pytest.mark.parametrize("end", ["dead", "cancelled", "done"])
def test_a_job_that_is_sent_anew_starts_from_its_beginning(rig: Rig, stepper, end):
    daemon = stepper.start(write=["k"], remember="0s")
    rig.publish({"id": "a"})
    stepper.save("a", "half")
    if end == "cancelled":
        rig.cli("cancel", "work", "a")
    else:
        stepper.step("a", DONE if end == "done" else {"outcome": "reject"})
    daemon.wait_settled(end)
    if end == "cancelled":
        rig.cli("cancel", "work", "a", "--undo")
        # A replica learns of an undo with its next report, and drops the job until then.
        assert daemon.stop() == 0
        rig.start()

    rig.publish({"id": "a"})
    assert "checkpoint" not in stepper.run("a", 2)


def test_a_message_with_the_same_id_and_another_body_has_a_checkpoint_of_its_own(rig, stepper):
    stepper.start()
    rig.publish({"id": "a", "month": "May"})
    stepper.step("a", {"outcome": "defer", "after": "1h", "checkpoint": "half of May"})

    rig.publish({"id": "a", "month": "June"})
    assert "checkpoint" not in stepper.run("a", 2)


def test_the_next_job_of_a_debounced_burst_starts_from_its_beginning(rig: Rig, stepper):
    stepper.start(debounce={"quiet": "100ms"})
    rig.publish({"id": "a"})
    stepper.step("a", DEFER | {"checkpoint": "a quarter"})
    assert stepper.run("a", 2)["checkpoint"] == "a quarter"
    stepper.step("a", {"outcome": "defer", "after": "1h", "checkpoint": "half"})

    rig.publish({"id": "a"})
    assert "checkpoint" not in stepper.run("a", 3)


@pytest.mark.parametrize(("outcome", "expected"), [("defer", "half"), ("reject", None)])
def test_a_second_message_that_waits_in_another_replica_gets_only_a_live_jobs_checkpoint(
    rig: Rig, stepper, outcome, expected
):
    one_at_a_time = {"queues": {rig.queue: {"prefetch": 1}}}
    stepper.start(sections=one_at_a_time)
    rig.publish({"id": "a"})
    stepper.run("a")
    stepper.start(sections=one_at_a_time)
    rig.publish({"id": "a"})
    wait_for("it to wait in Redis", lambda: rig.redis.keys(f"{{{rig.namespace}}}:line:*"))

    stepper.step("a", {"outcome": outcome, "after": "1h", "checkpoint": "half"})
    assert stepper.run("a", 2).get("checkpoint") == expected


def test_a_renamed_job_goes_on_from_the_checkpoint_of_its_former_name(rig: Rig, stepper):
    old = stepper.start(sections={"shutdown": {"drain": "100ms"}})
    rig.publish({"id": "a"})
    stepper.save("a", "half")
    assert old.stop() == 0

    new = rig.start(rig.config(jobs={"export": stepper.job(formerly="work")}))
    assert stepper.run("a", 2)["checkpoint"] == "half"
    stepper.step("a", DONE)
    new.wait_settled("done")
    assert stepper.saved() == []


def test_a_job_of_an_ordered_queue_keeps_its_place_between_its_runs(rig: Rig, stepper):
    stepper.start(write=["k"], sections={"queues": {rig.queue: {"ordered": True}}})
    rig.amqp.publish_all(rig.queue, [{"id": "a"}, {"id": "b"}])
    stepper.step("a", DEFER | {"checkpoint": "half"})

    assert stepper.run("a", 2)["checkpoint"] == "half"
    assert stepper.runs("b") == []
    stepper.step("a", DONE)
    assert "checkpoint" not in stepper.run("b")


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_frozen_replica_cannot_overwrite_a_newer_checkpoint(rig: Rig, stepper, has_finished):
    broker = rig.proxy(rig.amqp.url)
    frozen = stepper.start("stop", sections=SHORT_LEASE | {"amqp": {"url": broker.url}})
    stale = {"checkpoint": "stale"}
    rig.publish({"id": "a", "on_stop": stale | {"outcome": "retry"}})
    stepper.save("a", "first")
    child = stepper.run("a")["pid"]

    frozen.signal(signal.SIGSTOP)
    stepper.step("a", stale)
    os.kill(child, signal.SIGSTOP)
    broker.refuse()
    other = stepper.start(sections=SHORT_LEASE)
    assert stepper.run("a", 2)["checkpoint"] == "first"
    stepper.save("a", "newer")
    if has_finished:
        stepper.step("a", DONE)
        other.wait_settled("done")

    os.kill(child, signal.SIGCONT)
    frozen.signal(signal.SIGCONT)
    frozen.wait_log("the lease was lost")
    frozen.stop()
    assert stepper.saved() == ([] if has_finished else ["newer"])


def test_a_checkpoint_that_is_given_while_redis_is_out_of_reach_is_saved_when_it_is_back(
    rig: Rig, stepper
):
    redis = rig.proxy(rig.redis_url)
    daemon = stepper.start(lease="2m", sections={"redis": {"url": redis.url}})
    rig.publish({"id": "a"})
    stepper.run("a")

    redis.refuse()
    daemon.wait_unready()
    stepper.step("a", {"checkpoint": "during the outage"})
    redis.restore()

    wait_for("the checkpoint", lambda: stepper.saved() == ["during the outage"])
    assert len(stepper.runs("a")) == 1


def test_thousands_of_checkpoints_cost_redis_a_few_writes(rig: Rig, stepper):
    rig.private_redis("notify-keyspace-events Kh")
    changes = rig.cleanup.enter_context(rig.redis.pubsub(ignore_subscribe_messages=True))
    changes.psubscribe("*:checkpoints:*")
    stepper.start()
    rig.publish({"id": "a"})
    stepper.run("a")

    started = time.monotonic()
    stepper.step("a", [{"checkpoint": row} for row in range(20_001)])
    wait_for("the last checkpoint", lambda: stepper.saved() == [20_000])
    seconds = time.monotonic() - started

    stepper.step("a", DONE)
    writes = len(list(takewhile(lambda change: change["data"] == "hset", changes.listen())))
    assert 1 <= writes <= 5 * seconds + 1


def test_a_job_that_dies_with_its_replica_at_the_same_checkpoint_is_still_a_crash_loop(
    rig: Rig, stepper
):
    daemon = stepper.start(retry={"attempts": 1}, sections=SHORT_LEASE)
    rig.publish({"id": "a", "on_start": {"checkpoint": "always here"}})
    wait_for("the checkpoint", stepper.saved)
    for run in range(1, 5):
        stepper.run("a", run)
        daemon.kill()
        daemon = rig.start()

    assert "the daemon died" in error_of_dead_letter(rig)


@pytest.mark.parametrize("step", [{"checkpoint": 1}, DEFER | {"checkpoint": 1}])
@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"id": None}, "no `id` in the config"),
        ({"id": None, "write": ["k"]}, "the message has no id"),
        ({"remember": "0s"}, "holds no lease"),
        ({"write": ["k"], "commit": "grouped"}, "grouped"),
        ({"write": ["k"], "locking": "optimistic"}, "optimistic"),
    ],
)
def test_a_checkpoint_that_cannot_be_saved_fails_the_attempt_and_says_why(
    rig: Rig, stepper, settings, says, step
):
    stepper.start(retry={"attempts": 1}, **settings)
    rig.publish({"id": "a", "on_start": step})

    error = error_of_dead_letter(rig)
    assert "the checkpoint cannot be saved" in error
    assert says in error


def test_a_checkpoint_may_have_64_kib(rig: Rig, stepper):
    stepper.start()
    rig.publish({"id": "a"})
    largest = "x" * (65_536 - len('""'))
    stepper.save("a", largest)

    stepper.step("a", {"checkpoint": largest + "x"})
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "too_large"
    assert "65537 bytes, and the most is 64KiB" in letter.headers["leasehold-error"]
    assert stepper.saved() == [largest]


@pytest.mark.parametrize(
    "reply",
    [
        DEFER | {"state": {"k": 1}},
        DEFER | {"checkpoint": 1, "enqueue": [{"job": "work"}]},
        {"outcome": "retry", "checkpoint": 1, "state": {"k": 1}},
    ],
)
def test_a_reply_that_counts_on_what_only_done_commits_fails_the_attempt(rig, stepper, reply):
    stepper.start(write=["k"], retry={"attempts": 1})
    rig.publish({"id": "a", "on_start": reply})

    assert "in a `checkpoint`" in error_of_dead_letter(rig)
    assert (rig.state("k"), stepper.saved()) == (None, [])


def test_exec_and_http_get_a_checkpoint_in_the_document_and_give_one_in_the_reply(rig: Rig):
    script = """import json, sys
step = json.load(sys.stdin).get("checkpoint", 0)
later = {"outcome": "defer", "after": 0, "checkpoint": step + 1}
print(json.dumps({"outcome": "done", "result": step} if step == 3 else later))"""
    deferral = Answer(200, body=json.dumps(DEFER | {"checkpoint": "half"}).encode())
    endpoint = rig.cleanup.enter_context(Endpoint(deferral))
    handlers = {
        "by_exec": {"kind": "exec", "command": [sys.executable, "-c", script]},
        "by_http": {"kind": "http", "url": endpoint.url},
    }
    job = {"id": "${payload}"}
    jobs = {
        name: job | {"queue": rig.new_queue(name), "handler": handler | {"input": "job"}}
        for name, handler in handlers.items()
    }
    rig.start(rig.config(jobs=jobs))

    assert [rig.cli_json("enqueue", name, "1", "--wait") for name in jobs] == [[3], [None]]
    assert [json.loads(it.body).get("checkpoint") for it in endpoint.requests] == [None, "half"]


def test_job_and_status_show_progress_and_job_shows_a_waiting_jobs_checkpoint(rig: Rig, stepper):
    stepper.start()
    rig.publish({"id": "a"})
    progress = {"done": 5000, "total": 40000, "note": "orders of May\x1b[2J"}
    stepper.save("a", {"row": 5000}, progress=progress)

    shown = "5000 of 40000, orders of May\\u001b[2J"
    assert f"attempt 1, progress {shown}" in rig.cli("job", "work", "a").stdout
    wait_for("status to show it", lambda: shown in rig.cli("status").stdout)

    stepper.step("a", {"outcome": "defer", "after": "1h"})
    wait_for("the delay", lambda: "delayed" in rig.cli("job", "work", "a", expect=None).stdout)
    [found] = rig.cli_json("job", "work", "a", "--json")
    assert found["checkpoint"]["value"] == {"row": 5000}
    assert found["checkpoint"]["progress"] == progress


def test_progress_needs_no_id_and_no_redis(rig: Rig, stepper):
    daemon = stepper.start(id=None, retry={"attempts": 1}, sections={"redis": None})
    rig.publish({"on_start": [{"progress": {"done": 1}}, DONE]})

    daemon.wait_settled("done")
    assert daemon.logs("malformed") == []


def test_try_takes_a_checkpoint_shows_the_last_and_finds_one_that_cannot_be_saved(rig, stepper):
    payload = json.dumps({"id": "a", "on_start": [{"checkpoint": 6}, DONE]})
    rig.config(jobs={"work": stepper.job()})
    [tried] = rig.cli_json("try", "work", payload, "--checkpoint", "5", "--json")
    assert (tried["document"]["checkpoint"], tried["checkpoint"]) == (5, 6)

    rig.config(jobs={"work": stepper.job(id=None)})
    assert "no `id` in the config" in rig.cli("try", "work", payload, expect=1).stdout
