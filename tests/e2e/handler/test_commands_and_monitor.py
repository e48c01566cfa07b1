"""What a `process` handler can ask of the daemon, its `max_memory`, and its monitor."""

import json
import sys
from pathlib import Path

import pytest

from rig import Rig, wait_for

COMMAND = [sys.executable, str(Path(__file__).with_name("commanding_handler.py"))]


def config(rig, job=None, **handler):
    handler = {"kind": "process", "command": COMMAND, "dir": str(rig.folder), **handler}
    settings = {"queue": rig.queue, "handler": handler, "retry": {"attempts": 2, "delay": "100ms"}}
    return rig.config(jobs={"work": settings | (job or {})})


def notes(rig, role):
    file = rig.folder / f"{role}.notes"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


@pytest.mark.parametrize(
    ("is_final", "reason", "runs"), [(True, "timed_out", 1), (False, "exhausted", 2)]
)
def test_a_child_can_shorten_the_timeout_of_a_job(rig: Rig, is_final, reason, runs):
    rig.start(config(rig))
    rig.publish({"timeout": {"seconds": 0.1, "final": is_final}, "sleep": 600})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == reason
    assert "timed out after 100ms" in letter.headers["leasehold-error"]
    assert len(notes(rig, "child")) == runs


def test_a_child_can_lengthen_it_for_one_job(rig: Rig):
    daemon = rig.start(config(rig, {"timeout": "1s", "retry": {"attempts": 1}}))
    rig.publish({"timeout": {"seconds": 1e300}, "sleep": 1.5})
    daemon.wait_settled("done")

    rig.publish({"sleep": 600})
    daemon.wait_settled("dead")


def test_a_child_is_replaced_after_the_job_that_takes_it_past_max_memory(rig: Rig):
    daemon = rig.start(config(rig, max_memory="64MiB"))
    for done, size in enumerate([0, 80 << 20, 0, 0], 1):
        rig.publish({"keep": size})
        daemon.wait_settled("done", done)

    first, second, third, fourth = (each["pid"] for each in notes(rig, "child"))
    assert first == second != third == fourth
    assert daemon.settled("retried") == 0


def test_a_queue_is_not_consumed_until_its_monitor_has_started(rig: Rig):
    (rig.folder / "monitor waits").touch()
    daemon = rig.start(config(rig, monitor="separate"), ready=False)
    wait_for("the queue", lambda: daemon.metric("consumer_up") == 1)
    assert "has yet to start" in daemon.get("/readyz")[1]
    assert rig.amqp.consumers(rig.queue) == 0

    (rig.folder / "monitor waits").unlink()
    rig.publish({})
    daemon.wait_settled("done")


def test_a_monitor_hears_of_endings_children_and_the_drain(rig: Rig):
    daemon = rig.start(config(rig, monitor="separate"))
    rig.publish({"die": True})
    daemon.wait_settled("dead")
    rig.publish({"tell": "list", "sleep": 600}, message_id="long")
    wait_for("the list", lambda: len(notes(rig, "monitor")) == 3)
    rig.cli("cancel", "work", "long")
    daemon.wait_settled("cancelled")
    assert daemon.stop() == 0

    death, told, listed, cancel, drain = notes(rig, "monitor")
    assert (death["as"], death["reason"]) == ("dead", "exhausted") and "code 3" in death["error"]
    assert told == {"from_child": "list"}
    [running] = listed["running"]["jobs"]
    assert (running["document"]["id"], listed["running"]["calls"]) == ("long", {"work": 3})
    assert cancel == {"as": "cancelled", "was_running": True, "revoked": False}
    assert drain == {"draining": {}}
    # Each child, also one that replaces another, has the monitor's note before its first job.
    assert notes(rig, "child")[:6:2] == [{"from_monitor": "hello"}] * 3


def test_an_ending_that_keeps_killing_the_monitor_does_not_hold_its_job_for_ever(rig: Rig):
    daemon = rig.start(config(rig, {"expires": "2001-01-01T00:00:00Z"}, monitor="separate"))
    rig.publish({"kills_monitor": True})
    rig.publish({})

    daemon.wait_settled("dead", 2)
    assert len([note for note in notes(rig, "monitor") if "as" in note]) == 4
    assert len(daemon.logs("could not report how the job has ended")) == 1


@pytest.mark.parametrize(
    ("handler", "said"),
    [
        ({"max_memory": 200_000}, "with its unit"),
        ({"monitor": "child", "processes": 2}, "one child"),
    ],
)
def test_check_says_what_is_wrong_with_the_keys(rig: Rig, handler, said):
    assert said in rig.cli("check", config=config(rig, **handler), expect=2).stderr
