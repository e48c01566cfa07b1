"""The broker does not take a job's copy or follow-up: for a while, or for good."""

import json

import pytest

from rig import Rig, wait_for

pytestmark = pytest.mark.xdist_group("managed")

REJECT = {"outcome": "reject", "error": "no"}
LARGE = "x" * 100_000


def follow_ups(*payloads: object) -> dict:
    return {"reply": {"enqueue": [{"job": "work", "payload": each} for each in payloads]}}


def narrow(rig: Rig, **sections) -> dict:
    """A few jobs that cannot be settled fill this window."""
    return rig.config(queues={rig.queue: {"prefetch": 4}}, **sections)


def assert_shown(rig: Rig, daemon, count: int, cause: str) -> None:
    daemon.wait_metric("jobs_unsettled", count, queue=rig.queue)
    wait_for("/readyz to name the cause", lambda: cause in daemon.get("/readyz")[1])
    assert not daemon.is_ready()


def assert_recovered(daemon) -> None:
    daemon.wait_metric("jobs_unsettled", 0)
    daemon.wait_ready()


def test_jobs_whose_retries_find_no_room_for_a_queue_do_not_stop_the_others(rig: Rig, vhost):
    vhost.limit_queues(2)
    daemon = rig.start(narrow(rig))

    rig.amqp.publish_all(rig.queue, [{"fail": 1}] * 20 + [{}] * 20)

    daemon.wait_settled("done", 20)
    assert_shown(rig, daemon, 20, "queue limit")
    vhost.limit_queues(100)
    daemon.wait_settled("done", 40)
    assert_recovered(daemon)


def test_a_long_delay_makes_do_with_the_delay_queues_that_there_is_room_for(rig: Rig, vhost):
    vhost.limit_queues(5)
    daemon = rig.start()

    rig.publish({"fail": 1, "after": "3s"})

    daemon.wait_settled("done")
    failed, retried = rig.handler.started()
    assert retried.started - failed.finished >= 3


def test_retries_that_an_alarm_holds_are_shown_and_do_not_stop_the_others(rig: Rig, set_alarm):
    daemon = rig.start(narrow(rig))
    rig.amqp.publish_all(rig.queue, [{"gate": "go", "fail": 1}] * 10 + [{}] * 20)
    rig.handler.wait_started(4)

    set_alarm(True)
    rig.handler.open("go")

    daemon.wait_settled("done", 20)
    assert_shown(rig, daemon, 10, "alarms")
    set_alarm(False)
    daemon.wait_settled("done", 30)
    assert_recovered(daemon)


def test_a_job_too_large_to_copy_is_dead_lettered_by_the_broker(rig: Rig, limit_message_size):
    assert rig.start(narrow(rig)).stop() == 0
    jobs = [{"n": n, "fail": 1, "padding": LARGE} for n in range(10)]
    rig.amqp.publish_all(rig.queue, [*jobs, {}])
    limit_message_size(65_536)

    daemon = rig.start()

    daemon.wait_settled("done")
    daemon.wait_settled("dead", 10)
    letters = [letter.payload for letter in rig.amqp.take(rig.dead_queue, 10)]
    assert sorted(letters, key=lambda job: job["n"]) == jobs


def test_without_a_dead_letter_exchange_it_is_held_aside(rig: Rig, limit_message_size):
    rig.amqp.declare(rig.queue, "classic")
    rig.amqp.publish_all(rig.queue, [{"reply": REJECT, "padding": LARGE}] * 10 + [{}] * 20)
    limit_message_size(65_536)

    daemon = rig.start(narrow(rig))

    daemon.wait_settled("done", 20)
    assert_shown(rig, daemon, 10, "max_message_size")
    assert daemon.stop() == 0
    wait_for("the jobs to be back", lambda: rig.amqp.depth(rig.queue) == 10)


def test_a_follow_up_that_is_too_large_waits_in_the_dead_letters(rig: Rig, limit_message_size):
    rig.amqp.declare(rig.queue)
    children = follow_ups({"name": "a"}, {"name": "large", "padding": LARGE}, {"name": "b"})
    script = rig.folder / "reply.json"
    script.write_text(json.dumps({"outcome": "done", "state": {"k": 1}, **children["reply"]}))
    handler = {"kind": "exec", "input": "job", "command": ["cat", str(script)]}
    parent = {"queue": rig.queue, "type": "parent", "write": ["k"], "handler": handler}
    rig.config(jobs={"parent": parent, "work": rig.job(remember="1h")})
    limit_message_size(65_536)
    daemon = rig.start()

    rig.publish({}, type="parent", message_id="p")

    daemon.wait_settled("done", 2, job_name="work")
    [letter] = wait_for("the letter", lambda: rig.cli_json("dead", "list", rig.queue, "--json"))
    assert (letter["id"], letter["reason"], rig.state("k")) == ("p", "too_large", 1)
    assert daemon.settled("duplicate") == 0

    limit_message_size(16 << 20)
    assert daemon.stop() == 0
    script.unlink()
    rig.cli("dead", "replay", rig.queue)
    rig.start()
    rig.handler.wait_finished(name="large")
    assert sorted(run.name for run in rig.handler.started()) == ["a", "b", "large"]


@pytest.mark.parametrize("single", [False, True], ids=["plain", "single-active-consumer"])
def test_follow_ups_into_their_own_full_queue_all_run(rig: Rig, vhost, single):
    full = {"max_length": 10, "overflow": "reject-publish", "single_active_consumer": single}
    rig.amqp.declare(rig.queue, "classic", **full)
    for parent in range(4):
        rig.publish(follow_ups(*({"name": f"{parent}.{child}"} for child in range(30))))

    daemon = rig.start(narrow(rig))

    daemon.wait_settled("done", 124)
    assert len({run.name for run in rig.handler.finished() if run.name}) == 120


def test_a_cancel_that_lands_after_the_commit_does_not_lose_the_follow_ups(rig: Rig):
    other = rig.new_queue("other")
    rig.amqp.declare(other, "classic", max_length=0, overflow="reject-publish")
    config = rig.config(jobs={"work": rig.job(write=["k"]), "next": rig.job(queue=other)})
    daemon = rig.start(config)
    rig.cli("pause", other)
    reply = {"enqueue": [{"job": "next", "payload": {"name": "next"}}]}
    rig.publish({"add": 1, "reply": reply}, message_id="m")
    wait_for("the commit", lambda: rig.state("k"))

    daemon.kill()
    rig.cli("cancel", "work", "m")
    rig.amqp.delete(other)
    rig.cli("resume", other)
    rig.start(config)

    rig.handler.wait_finished(name="next")
    assert rig.state("k") == 1
