"""A handler is told what leasehold itself tells two jobs apart by."""

from rig import Rig


def keys_of(rig: Rig, name: str) -> set[str]:
    return {run.job["idempotency_key"] for run in rig.handler.started(name)}


def test_two_bodies_with_one_message_id_have_a_key_each_on_every_attempt(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(write="a", retry={"delay": "100ms"})}))

    for name in ("first", "second"):
        rig.publish({"name": name, "fail": 1}, message_id="m-1")
    rig.publish({"name": "no id", "fail": 1})

    daemon.wait_settled("done", 3)
    assert [run.job["id"] for run in rig.handler.started()].count("m-1") == 4
    [first], [second], [anonymous] = (keys_of(rig, name) for name in ("first", "second", "no id"))
    assert len({first, second, anonymous}) == 3


def test_with_an_id_template_the_key_follows_the_job_and_its_id_alone(rig: Rig):
    jobs = {kind: rig.job(type=kind, id="${payload.order}", remember="0s") for kind in "ab"}
    daemon = rig.start(rig.config(jobs=jobs))

    for kind, sent in [("a", 1), ("a", 2), ("b", 1)]:
        rig.publish({"name": kind, "order": 7, "sent": sent}, type=kind)

    daemon.wait_settled("done", 3)
    [of_a], [of_b] = keys_of(rig, "a"), keys_of(rig, "b")
    assert of_a != of_b
