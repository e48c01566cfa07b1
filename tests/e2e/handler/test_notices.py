"""Notices let a child stop one of its jobs, and go on with the others."""

import os

import pytest

from rig import Rig, holds_for, wait_for
from rig.waiting import PATIENCE
from stepping import DEFER, DONE, Stepper

STOPS = {"on_stop": {"outcome": "retry", "error": "at row 7"}}
STUCK = {"on_stop": {"stopping": True}}
MANY = {"in_flight": 300}


@pytest.fixture
def stepper(rig: Rig):
    return Stepper(rig)


def start_neighbours(rig, stepper, count):
    ids = [f"n{number}" for number in range(count)]
    rig.amqp.publish_all(rig.queue, [{"id": each, "key": each} for each in ids])
    wait_for("all to run", lambda: len(stepper.received()) == count)
    return ids


def start_with_quick_timeout(rig, stepper):
    """Starts the jobs `work` and `brief`, which share a child. The latter soon times out."""
    work = stepper.job(["stop"], MANY, write=["${payload.key}"], retry={"attempts": 1})
    handlers, work["handler"] = {"app": work["handler"]}, "app"
    brief = work | {"queue": rig.new_queue("brief"), "timeout": "300ms"}
    config = rig.config(handlers=handlers, jobs={"work": work, "brief": brief})
    return rig.start(config), brief["queue"]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_200_jobs_go_on_while_others_in_their_child_time_out_and_are_cancelled(rig: Rig, stepper):
    daemon, brief = start_with_quick_timeout(rig, stepper)
    neighbours = start_neighbours(rig, stepper, 200)

    rig.amqp.publish(brief, {"id": "late", "key": "late"} | STOPS)
    rig.publish({"id": "unwanted", "key": "unwanted"} | STOPS)
    stepper.run("unwanted")
    rig.cli("cancel", "work", "unwanted")

    [letter] = rig.amqp.take(f"{brief}.dead")
    assert letter.headers["leasehold-error"] == "timed out after 300ms; at row 7"
    daemon.wait_settled("cancelled")
    for each in neighbours:
        stepper.step(each, DONE, wait=False)
    daemon.wait_settled("done", 200)
    received = stepper.received()
    assert sorted(line["stop"] for line in received if "stop" in line) == ["cancel", "timeout"]
    assert (len(received), len({line["pid"] for line in received})) == (204, 1)


def test_a_stuck_job_keeps_its_key_until_its_neighbours_end_and_a_new_child_takes_other_jobs(
    rig: Rig, stepper
):
    daemon, brief = start_with_quick_timeout(rig, stepper)
    [neighbour] = start_neighbours(rig, stepper, 1)
    rig.amqp.publish(brief, {"id": "stuck", "key": "k"} | STUCK)
    old_child = stepper.run("stuck")["pid"]
    rig.publish({"id": "behind", "key": "k", "on_start": DONE})
    daemon.wait_log("the job has not stopped", id="stuck")

    rig.publish({"id": "other", "key": "other", "on_start": DONE})
    assert stepper.run("other")["pid"] != old_child
    holds_for("the key to be held", lambda: not stepper.runs("behind"), 1)

    stepper.step(neighbour, DONE)
    stepper.run("behind")
    assert not is_alive(old_child)
    assert len(stepper.runs(neighbour)) == 1
    [letter] = rig.amqp.take(f"{brief}.dead")
    assert "did not stop when it was told to" in letter.headers["leasehold-error"]


def test_a_stuck_job_is_killed_with_its_child_when_its_lease_is_lost(rig: Rig, stepper):
    daemon = stepper.start("stop", handler=MANY, write=["${payload.key}"], lease="8s")
    start_neighbours(rig, stepper, 1)
    rig.publish({"id": "stuck", "key": "k"} | STUCK)
    child = stepper.run("stuck")["pid"]
    rig.cli("cancel", "work", "stuck")
    daemon.wait_log("the job has not stopped")

    rig.redis.delete(f"{{{rig.namespace}}}:lock:k")
    wait_for("the child to end", lambda: not is_alive(child))
    assert stepper.run("n0", 2)["attempt"] == 1


def test_a_job_that_is_cancelled_while_it_is_stuck_ends_as_cancelled(rig: Rig, stepper):
    daemon, brief = start_with_quick_timeout(rig, stepper)
    [neighbour] = start_neighbours(rig, stepper, 1)
    rig.amqp.publish(brief, {"id": "stuck", "key": "k"} | STUCK)
    daemon.wait_log("the job has not stopped")
    rig.cli("cancel", "brief", "stuck")
    # The replica reads the controls and answers a question in the same turn.
    rig.cli("job", "brief", "stuck")

    stepper.step(neighbour, DONE)
    daemon.wait_settled("cancelled")


def get_stuck_in_two_children(rig, stepper):
    """Each child has another job, `first` or `second`. The job `third` waits for a new child."""
    daemon, brief = start_with_quick_timeout(rig, stepper)
    for name in ("first", "second"):
        rig.publish({"id": name, "key": name})
        stepper.run(name)
        rig.amqp.publish(brief, {"id": f"stuck {name}", "key": f"stuck {name}"} | STUCK)
        daemon.wait_log("the job has not stopped", id=f"stuck {name}")
    daemon.wait_metric("handler_up", 0, job_name="work")
    rig.publish({"id": "third", "key": "third", "on_start": DONE})


def test_only_one_old_child_runs_beside_a_new_one_and_the_handler_is_down_meanwhile(rig, stepper):
    get_stuck_in_two_children(rig, stepper)

    stepper.step("second", DONE)
    stepper.run("third")
    assert [is_alive(stepper.run(name)["pid"]) for name in ("first", "second")] == [True, False]


def test_the_second_old_child_is_stopped_after_a_minute_and_its_job_spends_no_attempt(rig, stepper):
    get_stuck_in_two_children(rig, stepper)

    wait_for("a new child", lambda: stepper.runs("third"), 60 + PATIENCE, every=0.5)
    assert stepper.run("second", 2)["attempt"] == 1
    assert len(stepper.runs("first")) == 1 and is_alive(stepper.run("first")["pid"])


def test_a_checkpoint_past_the_bound_of_a_line_ends_only_its_own_job(rig: Rig, stepper):
    daemon = stepper.start("stop", handler=MANY, sections={"bounds": {"reply": "1KiB"}})
    [neighbour] = start_neighbours(rig, stepper, 1)
    rig.publish({"id": "large", "on_start": {"checkpoint": "x" * 2000}} | STOPS)

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "too_large"
    stepper.step(neighbour, DONE)
    daemon.wait_settled("done")
    assert len(stepper.runs(neighbour)) == 1


def test_a_child_that_does_not_answer_is_killed_and_its_other_jobs_spend_no_attempt(rig, stepper):
    _, brief = start_with_quick_timeout(rig, stepper)
    [neighbour] = start_neighbours(rig, stepper, 1)
    rig.amqp.publish(brief, {"id": "silent", "key": "k"})

    rig.amqp.take(f"{brief}.dead")
    assert not is_alive(stepper.run("silent")["pid"])
    assert stepper.run(neighbour, 2)["attempt"] == 1


def test_work_that_is_finished_at_a_timeouts_notice_is_committed(rig: Rig, stepper):
    daemon = stepper.start("stop", write=["k"], timeout="100ms")
    rig.publish({"id": "a", "on_stop": DONE | {"state": {"k": 1}}})

    daemon.wait_settled("done")
    assert rig.state("k") == 1


def test_a_drain_is_announced_at_its_start_and_stops_the_jobs_that_remain_at_its_end(rig, stepper):
    daemon = stepper.start("drain", "stop", handler=MANY, sections={"shutdown": {"drain": "2s"}})
    rig.publish({"id": "yields", "on_drain": DEFER | {"checkpoint": "at the notice"}})
    rig.publish({"id": "stays", "on_stop": {"outcome": "retry", "checkpoint": "at the stop"}})
    yields, stays = stepper.run("yields")["seq"], stepper.run("stays")["seq"]

    assert daemon.stop() == 0
    notices = [(it["seq"], it.get("notice"), it.get("stop")) for it in stepper.received()[2:]]
    assert notices == [(yields, "drain", None), (stays, "drain", None), (stays, None, "drain")]
    rig.start()
    later = [stepper.run(each, 2) for each in ("yields", "stays")]
    assert [(it["checkpoint"], it["attempt"]) for it in later] == [
        ("at the notice", 1),
        ("at the stop", 1),
    ]


def test_a_child_that_has_not_asked_gets_no_notice(rig: Rig, stepper):
    daemon = stepper.start(sections={"shutdown": {"drain": "300ms"}})
    rig.publish({"id": "a"})
    stepper.run("a")

    assert daemon.stop() == 0
    assert len(stepper.received()) == 1


def test_a_childs_start_up_does_not_count_towards_a_timeout(rig: Rig, stepper):
    slow = {"env": {"START_UP_SECONDS": "2"}}
    daemon = stepper.start(handler=slow, timeout="1s", retry={"attempts": 1})
    rig.publish({"id": "hangs"})
    rig.publish({"id": "after the restart", "on_start": DONE})

    daemon.wait_settled("done")
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.payload == {"id": "hangs"}
    assert len(stepper.runs("hangs")) == 1


def test_the_log_says_so_if_the_pool_is_smaller_than_a_handlers_capacity(rig: Rig, stepper):
    daemon = stepper.start(handler=MANY, sections={"pool": {"concurrency": 8}})

    daemon.wait_log("only 8 jobs run at once, though the config of work allows 300")
