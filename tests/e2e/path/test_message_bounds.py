"""A message past a bound goes to the dead letters, with the bound named."""

import pytest

from rig import Rig, holds_for, wait_for

BOUNDS = {"body": "10KiB", "reply": "4KiB", "state": "1KiB", "keys": 3, "key_length": 32}


@pytest.fixture
def bounded(rig: Rig):
    job = rig.job(id="${payload.id}", write=["${payload.keys[*]}"])
    return rig.start(rig.config(bounds=BOUNDS, jobs={"work": job}))


@pytest.mark.parametrize(
    ("bound", "excess", "runs"),
    [
        ("body", {"padding": "x" * 10 * 1024}, 0),
        ("keys", {"keys": list("abcd")}, 0),
        ("key_length", {"keys": ["k" * 33]}, 0),
        ("key_length", {"id": "i" * 33}, 0),
        ("reply", {"reply": {"result": "x" * 4096, "state": {"a": 1}}}, 1),
        ("state", {"reply": {"state": {"a": "x" * 1024}}}, 1),
    ],
    ids=["body", "keys", "key_length", "id_length", "reply", "state"],
)
def test_a_job_past_a_bound_is_dead_lettered_without_retries(
    rig: Rig, bounded, bound, excess, runs
):
    payload = {"id": "big", "name": "big", "keys": ["a"]} | excess

    rig.publish(payload)

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "too_large"
    assert f"bounds.{bound}" in letter.headers["leasehold-error"]
    assert letter.payload == payload
    assert (len(rig.handler.started()), rig.state("a")) == (runs, None)
    rig.publish({"id": "next", "keys": ["a"]})
    bounded.wait_settled("done")


def test_a_job_exactly_at_its_bounds_runs(rig: Rig, bounded):
    state = {"a": "x" * (1024 - len('""'))}

    rig.publish({"id": "i" * 32, "keys": ["a", "b", "k" * 32], "reply": {"state": state}})

    bounded.wait_settled("done")
    assert rig.state("a") == state["a"]


def test_the_default_bounds_take_a_large_job(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(write=["item:${payload.keys[*]}"])}))

    rig.publish({"keys": list(range(1000)), "add": 1, "padding": "x" * 4_000_000})

    daemon.wait_settled("done")
    assert rig.state("item:0") == rig.state("item:999") == 1


def test_a_backlog_of_large_bodies_is_not_all_taken_into_memory(rig: Rig):
    size, held = 100_000, 1_000_000
    daemon = rig.start(rig.config(bounds={"body": 2 * size, "held": held}))

    rig.amqp.publish_all(rig.queue, [{"gate": "go", "padding": "x" * size}] * 60)

    rig.handler.wait_started()
    wait_for("the bound to hold", lambda: daemon.metric("held_bytes") <= held + size)
    holds_for("the bound holds", lambda: daemon.metric("held_bytes") <= held + size, 1)
    rig.handler.open("go")
    daemon.wait_settled("done", 60)
    assert {run.attempt for run in rig.handler.started()} == {1}
