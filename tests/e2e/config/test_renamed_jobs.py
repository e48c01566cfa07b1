"""Jobs stay exact while their names and types change from one config to the next."""

import pytest

from rig import Rig, wait_for
from rig.refused_event import RefusedEvent

PAYMENTS = 100


def pay(rig: Rig, **settings):
    return rig.job(write="account", **settings)


def send_payments(rig: Rig, queue: str):
    for number in range(PAYMENTS):
        rig.amqp.publish(queue, {"id": number, "add": 1}, message_id=f"m-{number}", type="pay")


def run_payments(rig: Rig, jobs, outcome: str):
    daemon = rig.start(rig.config(jobs=jobs))
    send_payments(rig, next(iter(jobs.values()))["queue"])
    daemon.wait_settled(outcome, PAYMENTS)
    assert daemon.stop() == 0


def renamed(rig: Rig):
    own = "${payload.id}"
    return {"old": pay(rig, id=own)}, {"new": pay(rig, id=own, formerly="old")}


def split_off(rig: Rig):
    typed = pay(rig, type="pay", id="${payload.id}", formerly="rest")
    return {"rest": pay(rig)}, {"pay": typed, "rest": pay(rig)}


def moved(rig: Rig):
    after = pay(rig, queue=rig.new_queue("next"), formerly=["older", f"pay@{rig.queue}"])
    return {"pay": pay(rig)}, {"pay": after}


@pytest.mark.parametrize("change", [renamed, split_off, moved])
@pytest.mark.parametrize("direction", [1, -1], ids=["deploy", "rollback"])
def test_what_was_done_under_one_config_is_a_duplicate_under_the_other(rig: Rig, change, direction):
    first, second = change(rig)[::direction]

    run_payments(rig, first, "done")
    run_payments(rig, second, "duplicate")

    assert rig.state("account") == PAYMENTS


@pytest.mark.parametrize("direction", [1, -1], ids=["deploy", "rollback"])
def test_a_duplicate_across_a_rename_repeats_no_follow_up(rig: Rig, direction):
    receipt = rig.job(type="receipt", write="receipts")
    refused = RefusedEvent(rig)
    job = pay(rig, publish_to=refused.exchange)
    first, second = [{"old": job}, {"new": job | {"formerly": ["older", "old"]}}][::direction]
    reply = {"enqueue": [{"job": "receipt", "payload": {"add": 1}}], "publish": [refused.message]}
    doomed = rig.start(rig.config(jobs=first | {"receipt": receipt}))
    rig.publish({"add": 1, "reply": reply}, message_id="m-1")
    doomed.wait_settled("done", job_name="receipt")

    refused.redeliver(doomed)

    daemon = rig.start(rig.config(jobs=second | {"receipt": receipt}))
    daemon.wait_settled("duplicate", job_name=next(iter(second)))
    wait_for("the second sending", lambda: daemon.settled("duplicate", job_name="receipt"))
    assert (rig.state("account"), rig.state("receipts")) == (1, 1)


def test_a_former_name_still_reaches_its_job_and_its_results(rig: Rig):
    daemon = rig.start(rig.config(jobs={"old": pay(rig)}))
    rig.cli("enqueue", "old", '{"reply": {"result": 7}}', "--id", "done", "--wait")
    daemon.stop()
    rig.cli("enqueue", "old", '{"reply": {"enqueue": [{"job": "old", "payload": {"add": 1}}]}}')

    daemon = rig.start(rig.config(jobs={"new": pay(rig, formerly="old")}))

    daemon.wait_settled("done", 2, job_name="new")
    assert rig.state("account") == 1
    assert rig.cli_json("result", "new", "done") == [7]


def test_a_replayed_message_that_no_job_took_gets_all_of_its_passes_again(rig: Rig):
    daemon = rig.start(rig.config(jobs={"known": rig.job(type="known")}))
    rig.publish({}, type="new", headers={"leasehold-unrouted": 1000})
    daemon.wait_settled("dead")

    rig.cli("dead", "replay", rig.queue)

    wait_for("two more passes", lambda: daemon.settled("retried") >= 2)
    assert daemon.settled("dead") == 1


def test_passes_through_a_replica_that_lacks_the_type_spend_no_attempts(rig: Rig):
    known = {"known": rig.job(type="known")}
    old = rig.start(rig.config(jobs=known))
    rig.publish({"fail": 1}, type="new")
    wait_for("two passes", lambda: old.settled("retried") >= 2)
    old.stop()

    job = rig.job(type="new", retry={"attempts": 2, "delay": "100ms"})
    new = rig.start(rig.config(jobs=known | {"new": job}))

    new.wait_settled("done")
    assert [run.attempt for run in rig.handler.started()] == [1, 2]
