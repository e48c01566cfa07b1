"""A job's keys and id: what it holds, what it commits, and when it is a duplicate."""

import pytest

from rig import Rig, holds_for


@pytest.fixture
def keyed(rig: Rig) -> dict:
    job = rig.job(
        write=["${payload.write[*]}"], read=["${payload.read[*]}"], retry={"delay": "100ms"}
    )
    return rig.config(jobs={"work": job})


def script(name: str, write=(), read=(), **more) -> dict:
    return {"name": name, "write": list(write), "read": list(read), **more}


def test_a_handler_gets_the_whole_job_document(rig: Rig):
    job = rig.job(id="${payload.order}", write=["stock:${payload.sku}"], read=["fees"])
    rig.start(rig.config(jobs={"work": job}))
    rig.cli("state", "set", "fees", '{"flat": 2}')

    rig.publish({"order": 81, "sku": "x"}, message_id="m", headers={"tenant": "acme"})

    [run] = rig.handler.wait_finished()
    assert 0 < run.job.pop("fence") < 2**53
    assert len(run.job.pop("idempotency_key")) == 22
    assert run.job == {
        "seq": run.job["seq"],
        "queue": rig.queue,
        "job": "work",
        "id": "81",
        "attempt": 1,
        "payload": {"order": 81, "sku": "x"},
        "headers": {"tenant": "acme"},
        "properties": {"message_id": "m"},
        "routing_key": rig.queue,
        "keys": {"write": ["stock:x"], "read": ["fees"]},
        "state": {"stock:x": None, "fees": {"flat": 2}},
    }


def test_readers_share_a_key_and_a_writer_waits_for_them(rig: Rig, keyed):
    daemon = rig.start(keyed)
    rig.amqp.publish_all(rig.queue, [script("reader", read="k", gate="read")] * 3)
    rig.handler.wait_started(3, name="reader")

    rig.publish(script("writer", write="k"))

    daemon.wait_metric("jobs_waiting", 1)
    holds_for("the writer waits", lambda: not rig.handler.started("writer"), 0.5)
    assert daemon.metric("jobs_running") == 3
    rig.handler.open("read")
    rig.handler.wait_finished(name="writer")


def test_writers_on_two_replicas_take_turns_under_rising_tokens(rig: Rig, keyed):
    for _ in range(2):
        rig.start(keyed)

    both_orders = [script("w", write=keys, add=1, sleep=0.01) for keys in ("ab", "ba")]
    rig.amqp.publish_all(rig.queue, both_orders * 20)

    runs = rig.handler.wait_finished(40)
    assert rig.handler.most_at_once() == 1
    assert len({run.daemon_pid for run in runs}) == 2
    assert [run.job["state"]["a"] or 0 for run in runs] == list(range(40))
    fences = [run.job["fence"] for run in runs]
    assert fences == sorted(set(fences))


def test_only_done_commits(rig: Rig, keyed):
    daemon = rig.start(keyed)

    rig.publish(script("no", write="a", reply={"outcome": "reject", "state": {"a": 1}}))

    daemon.wait_settled("dead")
    assert rig.state("a") is None


def test_null_deletes_a_key_and_one_left_out_is_unchanged(rig: Rig, keyed):
    daemon = rig.start(keyed)
    rig.publish(script("set", write="ab", add=1))
    daemon.wait_settled("done")

    rig.publish(script("delete", write="ab", reply={"state": {"a": None}}))

    daemon.wait_settled("done", 2)
    assert not rig.redis.exists(f"{{{rig.namespace}}}:state:a")
    assert rig.state("b") == 1


def test_a_reply_that_sets_a_read_key_fails_and_commits_nothing(rig: Rig):
    job = rig.job(write=["mine"], read=["theirs"], retry={"attempts": 1})
    rig.start(rig.config(jobs={"work": job}))

    rig.publish({"reply": {"state": {"mine": 1, "theirs": 1}}})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert "theirs" in letter.headers["leasehold-error"]
    assert (rig.state("mine"), rig.state("theirs")) == (None, None)


def test_a_job_whose_key_is_missing_never_runs(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(write=["account:${payload.owner}"])}))

    rig.amqp.publish_all(rig.queue, [{}, {"owner": None}, {"owner": ""}, b"not JSON"])

    for letter in rig.amqp.take(rig.dead_queue, 4):
        assert letter.headers["leasehold-reason"] == "template"
        assert "payload.owner" in letter.headers["leasehold-error"]
    assert not rig.handler.started()


def test_by_default_a_duplicate_has_the_same_message_id_and_body(rig: Rig, keyed):
    daemon = rig.start(keyed)

    for message_id, amount in [("m", 1), ("m", 1), ("m", 10), ("n", 1)]:
        rig.publish(script("add", write="a", add=amount), message_id=message_id)

    daemon.wait_settled("done", 3)
    daemon.wait_settled("duplicate", 1)
    assert rig.state("a") == 12


def test_messages_without_an_id_all_run_and_are_counted_with_one_warning(rig: Rig, keyed):
    daemon = rig.start(keyed)

    rig.amqp.publish_all(rig.queue, [script("add", write="a", add=1)] * 3)

    daemon.wait_settled("done", 3)
    assert rig.state("a") == 3
    assert daemon.metric("jobs_without_id_total", job_name="work") == 3
    assert len(daemon.logs(level="WARN", job="work")) == 1
