"""Results, answers to RPC callers, and follow-up jobs."""

import json

import pika
import pytest

from rig import Rig, wait_for
from rig.refused_event import RefusedEvent


def result_of(value) -> dict:
    return {"reply": {"result": value}}


def test_a_result_is_kept_for_remember(rig: Rig):
    jobs = {"work": rig.job(id="${payload.id}", remember="4s")}
    daemon = rig.start(rig.config(jobs=jobs))
    assert rig.cli("result", "work", "a", expect=1).stdout == ""

    rig.publish({"id": "a", **result_of({"ok": True})})

    daemon.wait_settled("done")
    assert rig.cli_json("result", "work", "a") == [{"ok": True}]
    wait_for(
        "it to expire", lambda: rig.cli("result", "work", "a", expect=None).returncode, every=1
    )


def test_the_latest_result_of_an_id_wins(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(remember="1h")}))
    for count in (1, 2):
        rig.publish(result_of(count), message_id="m")
        daemon.wait_settled("done", count)
    assert rig.cli_json("result", "work", "m") == [2]


def test_wait_prints_the_result_after_retries_and_keeps_it_for_a_job_not_remembered(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(retry={"delay": "100ms"})}))
    payload = json.dumps({"fail": 1, **result_of([1, 2])})

    assert rig.cli_json("enqueue", "work", payload, "--id", "a", "--wait") == [[1, 2]]
    assert rig.cli_json("result", "work", "a") == [[1, 2]]


def test_wait_fails_with_the_error_of_a_job_that_dies(rig: Rig):
    rig.start()
    payload = json.dumps({"reply": {"outcome": "reject", "error": "no such account"}})
    assert "no such account" in rig.cli("enqueue", "work", payload, "--wait", expect=1).stderr


@pytest.fixture
def answers(rig: Rig) -> str:
    queue = rig.new_queue("answers")
    rig.amqp.declare(queue, "classic")
    return queue


def test_a_caller_is_answered_once_after_retries_and_again_for_a_duplicate(rig: Rig, answers):
    job = rig.job(id="${payload.id}", retry={"delay": "100ms"})
    daemon = rig.start(rig.config(jobs={"work": job}))

    for call, value in (("first", 1), ("again", 2)):
        payload = {"id": "a", "fail": 1, **result_of(value)}
        rig.publish(payload, reply_to=answers, correlation_id=call)
        [answer] = rig.amqp.take(answers)
        assert (answer.properties.correlation_id, answer.payload) == (call, 1)
        assert answer.headers["leasehold-outcome"] == "done"

    daemon.wait_settled("duplicate")
    assert rig.amqp.depth(answers) == 0


def test_a_caller_is_told_of_a_job_that_dies(rig: Rig, answers):
    rig.start()
    rig.publish({"reply": {"outcome": "reject"}}, reply_to=answers, correlation_id="c")
    [answer] = rig.amqp.take(answers)
    assert (answer.properties.correlation_id, answer.headers["leasehold-outcome"]) == ("c", "dead")


def test_a_caller_on_direct_reply_to_is_answered_without_redis(rig: Rig):
    rig.start(rig.config(redis=None))

    with rig.amqp.channel() as channel:
        received = []
        channel.basic_consume("amq.rabbitmq.reply-to", lambda *got: received.append(got), True)
        properties = pika.BasicProperties(reply_to="amq.rabbitmq.reply-to")
        channel.basic_publish("", rig.queue, json.dumps(result_of(7)), properties)
        wait_for("the answer", lambda: channel.connection.process_data_events() or received)
    assert received[0][3] == b"7"


def test_a_caller_that_has_gone_holds_up_no_job(rig: Rig):
    daemon = rig.start()
    rig.amqp.publish_all(rig.queue, [{}] * 10, reply_to=rig.new_queue("gone"))
    daemon.wait_settled("done", 10)
    assert len(rig.handler.started()) == 10


def with_a_follow_up_job(rig: Rig, **sections):
    jobs = {
        "work": rig.job(id="${payload.name}", write=["parent"], lease="2s", retry={"attempts": 1}),
        "next": rig.job(queue=rig.new_queue("next"), write=["child"]),
    }
    return rig.config(jobs=jobs, **sections)


def parent(*follow_ups: dict, **more) -> dict:
    return {"name": "parent", "add": 1, "reply": {"enqueue": follow_ups}, **more}


CHILD = {"job": "next", "payload": {"name": "child", "add": 1}}


def test_follow_ups_run_once_each_though_their_parent_is_delivered_twice(rig: Rig):
    refused, config = RefusedEvent(rig), with_a_follow_up_job(rig)
    config["jobs"]["work"]["publish_to"] = refused.exchange
    doomed, job = rig.start(config), parent(CHILD, CHILD, {**CHILD, "id": "mine"})
    job["reply"]["publish"] = [refused.message]
    rig.publish(job)
    doomed.wait_settled("done", 3, job_name="next")

    refused.redeliver(doomed)

    daemon = rig.start()
    daemon.wait_settled("duplicate", job_name="work")
    wait_for("the second sending", lambda: daemon.settled("duplicate", job_name="next") >= 3)
    ids = {run.job["id"] for run in rig.handler.started("child")}
    assert len(ids) == 3 and "mine" in ids
    assert (rig.state("parent"), rig.state("child")) == (1, 3)


def test_a_follow_ups_delay_is_kept(rig: Rig):
    rig.start(with_a_follow_up_job(rig))
    rig.publish(parent({**CHILD, "delay": "1500ms"}))
    [child] = rig.handler.wait_started(name="child")
    assert child.started - rig.handler.finished("parent")[0].finished >= 1.5


def test_a_reply_that_enqueues_an_unknown_job_commits_and_publishes_nothing(rig: Rig):
    rig.start(with_a_follow_up_job(rig))

    rig.publish(parent(CHILD, {"job": "nxet", "payload": {}}))

    assert "nxet" in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
    assert (rig.state("parent"), rig.handler.started("child")) == (None, [])


def test_a_daemon_killed_between_commit_and_ack_still_produces_the_follow_up(rig: Rig):
    proxy = rig.proxy(rig.amqp.url)
    doomed = rig.start(with_a_follow_up_job(rig, amqp={"url": proxy.url}))
    rig.publish(parent(CHILD, gate="go"))
    rig.handler.wait_started()

    proxy.silence()
    rig.handler.open("go")
    wait_for("the commit", lambda: rig.state("parent"))
    doomed.kill()
    proxy.cut()
    assert rig.amqp.depth(rig.new_queue("next")) == 0

    survivor = rig.start(with_a_follow_up_job(rig))
    survivor.wait_settled("done", job_name="next")
    survivor.wait_settled("duplicate", job_name="work")
    assert (rig.state("parent"), rig.state("child")) == (1, 1)
    assert len(rig.handler.started("parent")) == 1
