"""`lock run` and `lock list`; `state watch`, `list` and `delete`; and state that expires."""

import json

import pytest

from rig import Rig, holds_for, wait_for
from shared import background


@pytest.fixture
def keyed(rig: Rig) -> dict:
    return rig.config(jobs={"work": rig.job(write=["k"])})


def test_lock_run_keeps_jobs_out_and_exits_with_its_commands_code(rig: Rig, keyed):
    rig.start(keyed)
    command = ["sh", "-c", "echo $LEASEHOLD_FENCE; read _; exit 7"]
    process, lines = background(rig, keyed, "lock", "run", "--write", "k", "--", *command)
    [fence] = map(int, wait_for("the command", lines))

    rig.publish({}, message_id="m")

    def contended() -> list[dict]:
        return [lock for lock in rig.cli_json("lock", "list", "--json") if lock["waiters"]]

    [lock] = wait_for("the job to wait", contended)
    assert (lock["key"], [holder["fence"] for holder in lock["holders"]]) == ("k", [fence])
    assert [(w["job"], w["id"], w["mode"]) for w in lock["waiters"]] == [("work", "m", "write")]
    assert not rig.handler.started()
    process.communicate(b"\n", timeout=30)
    assert process.returncode == 7
    assert rig.handler.wait_finished()[0].job["fence"] > fence
    wait_for("no lock to be left", lambda: not rig.cli_json("lock", "list", "--json"))


def test_lock_run_shares_a_read_key_and_times_out_on_a_write(rig: Rig, keyed):
    _, lines = background(rig, keyed, "lock", "run", "--read", "k", "--", "sh", "-c", "echo; cat")
    wait_for("the reader", lines)
    attempt = ("k", "--timeout", "300ms", "--", "echo", "ran")

    assert rig.cli("lock", "run", "--write", *attempt, expect=75).stdout == ""
    assert rig.cli("lock", "run", "--read", *attempt).stdout == "ran\n"


def test_lock_run_stops_its_command_when_the_lease_is_lost(rig: Rig):
    link = rig.proxy(rig.redis_url)
    config = rig.config(redis={"url": link.url}, locks={"lease": "3s"})
    command = ["sh", "-c", "trap 'echo stopped; exit' TERM; echo started; sleep 60 & wait"]
    process, lines = background(rig, config, "lock", "run", "--write", "k", "--", *command)
    wait_for("the command", lines)

    link.refuse()

    assert process.wait(30) == 75
    assert lines() == ["started", "stopped"]


def test_state_watch_prints_the_value_and_then_every_commit(rig: Rig, keyed):
    daemon = rig.start(keyed)
    _, lines = background(rig, keyed, "state", "watch", "k")
    wait_for("the first value", lines)
    large = "x" * 100_000

    rig.amqp.publish_all(rig.queue, [{"add": 1}] * 20)
    daemon.wait_settled("done", 20)
    rig.cli("state", "set", "k", json.dumps(large))
    wait_for("the large value", lambda: len(lines()) == 22)
    rig.cli("state", "delete", "k")

    wait_for("the deletion", lambda: len(lines()) == 23)
    assert [json.loads(line) for line in lines()] == [None, *range(1, 21), large, None]


def test_state_watch_outlasts_an_outage(rig: Rig, keyed):
    link = rig.proxy(rig.redis_url)
    _, lines = background(rig, keyed | {"redis": {"url": link.url}}, "state", "watch", "k")
    wait_for("the first value", lines)

    link.refuse()
    rig.cli("state", "set", "k", "1")
    link.restore()

    wait_for("the change that it missed", lambda: lines() == ["null", "1"])


def test_state_list_takes_its_prefix_as_text_and_delete_removes_keys(rig: Rig):
    for value, key in enumerate(["a*:1", "a*:2", "ab:1"]):
        rig.cli("state", "set", key, str(value))

    listed = rig.cli_json("state", "list", "a*", "--json")
    rig.cli("state", "delete", "a*:1", "a*:2", "unset")

    assert listed == [{"key": "a*:1", "value": 0}, {"key": "a*:2", "value": 1}]
    assert rig.cli_json("state", "list", "--json") == [{"key": "ab:1", "value": 2}]


def test_state_expires_only_if_its_last_writer_said_so(rig: Rig):
    config = rig.config(jobs={"work": rig.job(write=["brief", "kept"], state_expiry="4s")})
    daemon = rig.start(config)
    _, lines = background(rig, config, "state", "watch", "brief")
    wait_for("the first value", lines)

    rig.publish({"add": 1})
    daemon.wait_settled("done")
    rig.cli("state", "set", "kept", "2")

    wait_for("the expiry to be seen", lambda: lines() == ["null", "1", "null"])
    holds_for("the other key stays", lambda: rig.state("kept") == 2, 0.2)
