"""What the binary of the last release has stored opens whole."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from chaos.remains import DISPENSABLE
from rig import Daemon, Rig, holds_for, wait_for
from rig.refused_event import RefusedEvent

KEYED = {"write": ["${payload.key}"]}
# These expire within a minute, and this build does not read them.
BRIEF_KEYS_OF_THE_RELEASE = {"receipt"}
LEASE = {"lease": "1s"}


class Upgrade:
    """Runs the release with the rig's latest config, and then this build in its place."""

    def __init__(self, rig: Rig, release: Path) -> None:
        self._rig, self._release = rig, release

    def start_release(self, **sections) -> Daemon:
        self._old = self._rig.start(self._rig.config(locks=LEASE, **sections), binary=self._release)
        return self._old

    def old_cli(self, *arguments: str) -> str:
        return self._rig.cli(*arguments, binary=self._release).stdout

    def replace(self) -> Daemon:
        assert self._old.stop() == 0
        new, meta = self._rig.start(), f"{{{self._rig.namespace}}}:meta"
        wait_for("the migration to end", lambda: not self._rig.redis.hexists(meta, "migration"))
        return new


@pytest.fixture
def upgrade(rig: Rig, release: Path) -> Upgrade:
    return Upgrade(rig, release)


def exported(text: str) -> dict[str, dict]:
    return {line["key"]: line for line in map(json.loads, text.splitlines())}


def keys_with_a_ttl(rig: Rig) -> set[str]:
    """The kinds of the namespace's keys that `volatile-lru` could evict."""
    keys = rig.redis.scan_iter(f"{{{rig.namespace}}}:*", count=10_000)
    return (
        {key.split(":")[1] for key in keys if rig.redis.ttl(key) > 0}
        - DISPENSABLE
        - BRIEF_KEYS_OF_THE_RELEASE
    )


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_state_keeps_its_values_its_expiries_and_its_history(
    rig: Rig, upgrade: Upgrade, policy, redis_kind
):
    rig.private_redis(f"maxmemory 1gb\nmaxmemory-policy {policy}")
    job = rig.job(history=5, state_expiry={"cart": "1h"}, **KEYED)
    old = upgrade.start_release(jobs={"work": job})
    keys = ["account", "account", "cart", "deleted", *(f"many:{n}" for n in range(1500))]
    rig.amqp.publish_all(rig.queue, [{"key": key, "add": 1} for key in keys])
    old.wait_settled("done", len(keys))
    upgrade.old_cli("state", "set", "odd\n*", '{"big": 18446744073709551617}')
    upgrade.old_cli("state", "delete", "deleted")
    upgrade.old_cli("state", "set", "brief", "1", "--expiry", "8s")
    before = exported(upgrade.old_cli("state", "export"))
    histories = {key: upgrade.old_cli("state", "history", key) for key in keys[1:4]}
    highest_token = max(run.job["fence"] for run in rig.handler.started())

    new = upgrade.replace()

    after = exported(rig.cli("state", "export").stdout)
    for state in (before, after):
        state.pop("brief", None)
    expiries = [datetime.fromisoformat(it["cart"].pop("expires_at")) for it in (before, after)]
    assert abs(expiries[0] - expiries[1]) < timedelta(seconds=5)
    assert after == before
    assert {key: rig.cli("state", "history", key).stdout for key in histories} == histories
    assert keys_with_a_ttl(rig) == ({"state", "history"} if policy == "noeviction" else set())

    rig.publish({"name": "next", "key": "account", "add": 1})
    new.wait_settled("done")
    assert rig.state("account") == 3
    assert rig.handler.started("next")[0].job["fence"] > highest_token
    wait_for("the brief key to expire", lambda: rig.state("brief") is None)


def test_a_record_keeps_its_result_and_its_follow_ups(rig: Rig, upgrade: Upgrade, redis_kind):
    rig.private_redis()
    jobs = {
        "work": rig.job(type="work", id="${payload.name}", **KEYED),
        "next": rig.job(type="next", **KEYED),
    }
    old = upgrade.start_release(jobs=jobs)
    follow_up = {"job": "next", "payload": {"key": "receipts", "add": 1}}
    reply = {"result": {"paid": True}, "enqueue": [follow_up]}
    payment = {"name": "payment", "key": "account", "add": 5, "reply": reply}
    plain = [{"name": f"plain-{n}", "key": f"own:{n}", "add": 1} for n in range(1500)]
    rig.amqp.publish_all(rig.queue, [payment, *plain], type="work")
    old.wait_settled("done", len(plain) + 2)

    new = upgrade.replace()

    assert rig.cli_json("result", "work", "payment") == [{"paid": True}]
    assert keys_with_a_ttl(rig) == set()
    rig.amqp.publish_all(rig.queue, [payment, *plain], type="work")
    new.wait_settled("duplicate", len(plain) + 1, job_name="work")
    new.wait_settled("duplicate", job_name="next")
    assert (rig.state("account"), rig.state("receipts"), new.settled("done")) == (5, 1, 0)


def test_a_record_of_the_default_id_still_tells_bodies_apart(rig: Rig, upgrade: Upgrade):
    old = upgrade.start_release(jobs={"work": rig.job(**KEYED)})
    first = {"key": "account", "add": 5, "reply": {"result": "first"}}
    rig.publish(first, message_id="m")
    old.wait_settled("done")

    new = upgrade.replace()

    assert rig.cli_json("result", "work", "m") == ["first"]
    rig.publish(first, message_id="m")
    new.wait_settled("duplicate")
    rig.publish({"key": "account", "add": 7}, message_id="m")
    new.wait_settled("done")
    assert rig.state("account") == 12


def test_a_record_is_still_forgotten_after_remember(rig: Rig, upgrade: Upgrade):
    job = rig.job(id="${payload.key}", remember="6s", **KEYED)
    old = upgrade.start_release(jobs={"work": job})
    rig.publish({"key": "account", "add": 5, "reply": {"result": 1}})
    old.wait_settled("done")

    new = upgrade.replace()

    def is_forgotten() -> bool:
        return rig.cli("result", "work", "account", expect=None).returncode == 1

    wait_for("the record to be forgotten", is_forgotten, every=0.5)
    rig.publish({"key": "account", "add": 5})
    new.wait_settled("done")
    assert rig.state("account") == 10


def test_a_pause_and_a_cancel_still_hold(rig: Rig, upgrade: Upgrade):
    upgrade.start_release(jobs={"work": rig.job(id="${payload.name}", **KEYED)})
    upgrade.old_cli("pause", rig.queue)
    upgrade.old_cli("cancel", "work", "unwanted")
    for name in ("unwanted", "wanted"):
        rig.publish({"name": name, "key": "account", "add": 1})

    new = upgrade.replace()

    assert keys_with_a_ttl(rig) == set()
    holds_for("the queue to stay paused", lambda: not rig.handler.started(), 1)
    rig.cli("resume", rig.queue)
    new.wait_settled("cancelled")
    new.wait_settled("done")
    assert [run.name for run in rig.handler.started()] == ["wanted"]


def test_a_schedule_fires_the_time_that_the_upgrade_made_it_miss(rig: Rig, upgrade: Upgrade):
    """A schedule that had lost its record would begin with its next time, which is a year away."""
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=6)
    cron = f"{due.second} {due.minute} {due.hour} {due.day} {due.month} *"
    old = upgrade.start_release(schedules={"yearly": {"cron": cron, "job": "work"}})
    wait_for("the schedule", lambda: rig.redis.keys(f"{{{rig.namespace}}}:schedule:*"))
    assert old.stop() == 0
    assert not rig.handler.started(), "the release was to stop before the time came"
    wait_for("the time to pass", lambda: datetime.now(UTC) > due + timedelta(seconds=1))

    new = upgrade.replace()

    new.wait_settled("done")
    assert [run.job["id"] for run in rig.handler.started()] == [f"yearly-{due:%Y-%m-%dT%H:%M:%SZ}"]
    assert keys_with_a_ttl(rig) == set()


def test_an_open_fan_in_ends_with_the_children_of_both_versions(rig: Rig, upgrade: Upgrade):
    jobs = {name: rig.job(type=name, retry={"attempts": 1}) for name in ("parent", "child")}
    old = upgrade.start_release(jobs=jobs | {"work": rig.job(type="report", **KEYED)})
    children = [
        {"job": "child", "id": "early", "payload": {"reply": {"result": 1}}},
        {"job": "child", "id": "dead", "payload": {"fail": 1}},
        {"job": "child", "id": "late", "payload": {"reply": {"result": 2}}, "delay": "1h"},
    ]
    then = {"job": "work", "payload": {"name": "report", "key": "reports", "add": 1}}
    rig.publish({"reply": {"enqueue": children, "then": then}}, type="parent", message_id="p")
    old.wait_settled("done", 2)
    old.wait_settled("dead")

    new = upgrade.replace()

    assert "2 of 3 children have ended" in rig.cli("job", "parent", "p").stdout
    assert keys_with_a_ttl(rig) == set()
    rig.cli("delayed", "run", rig.queue)
    new.wait_settled("done", job_name="work")
    [report] = rig.handler.started("report")
    assert [(it["id"], it["outcome"], it["result"]) for it in report.job["children"]] == [
        ("early", "done", 1),
        ("dead", "dead", None),
        ("late", "done", 2),
    ]


def test_a_then_job_that_the_release_has_committed_does_not_run_again(rig: Rig, upgrade: Upgrade):
    refused = RefusedEvent(rig)
    report = rig.job(type="report", remember="0s", publish_to=refused.exchange, **KEYED)
    old = upgrade.start_release(jobs={"parent": rig.job(type="parent"), "work": report})
    payload = {"key": "reports", "add": 1, "reply": {"publish": [refused.message]}}
    then = {"job": "work", "id": "mine", "payload": payload}
    rig.publish({"reply": {"enqueue": [], "then": then}}, type="parent", message_id="p")
    refused.redeliver(old)

    new = rig.start()

    wait_for("the redelivery", lambda: new.settled("duplicate") or new.settled("done"))
    assert rig.state("reports") == 1


def test_of_a_debounced_burst_only_the_last_job_runs(rig: Rig, upgrade: Upgrade):
    # The release can have a job redelivered as it resizes its window, and would then run both.
    old = upgrade.start_release(
        jobs={"work": rig.job(debounce={"quiet": "5s"})}, queues={rig.queue: {"prefetch": 200}}
    )
    for name in ("first", "last"):
        rig.publish({"name": name}, message_id=name)
    old.wait_settled("deferred", 2)

    new = upgrade.replace()

    new.wait_settled("superseded")
    new.wait_settled("done")
    assert [run.name for run in rig.handler.started()] == ["last"]


def test_a_halted_key_stays_halted_and_then_goes_on_in_order(rig: Rig, upgrade: Upgrade):
    job = rig.job(id="${payload.name}", **KEYED)
    old = upgrade.start_release(jobs={"work": job}, queues={rig.queue: {"ordered": True}})
    steps = [{"name": name, "key": "order", "add": 1} for name in ("paid", "packed", "shipped")]
    steps.insert(1, {"name": "wrong", "key": "order", "reply": {"outcome": "reject"}})
    rig.amqp.publish_all(rig.queue, steps)
    old.wait_settled("dead")
    old.wait_metric("order_jobs", 2, state="parked")

    new = upgrade.replace()

    rig.publish({"name": "delivered", "key": "order", "add": 1})
    rig.publish({"name": "other", "key": "other", "add": 1})
    new.wait_settled("done")
    assert "halted" in rig.cli("order", "list", rig.queue).stdout
    assert rig.state("order") == 1
    rig.cli("dead", "purge", rig.queue, "--yes")
    new.wait_settled("done", 4)
    names = [run.name for run in rig.handler.started()]
    assert names == ["paid", "wrong", "other", "packed", "shipped", "delivered"]


@pytest.mark.parametrize("has_copy_ended", [True, False], ids=["copy_first", "original_first"])
def test_a_message_that_the_release_has_copied_and_not_acked_is_applied_once(
    rig: Rig, upgrade: Upgrade, has_copy_ended
):
    """The migration stops the release's sequencer at any moment, and these messages have no id."""
    job, queues = rig.job(**KEYED), {rig.queue: {"ordered": True}}
    old = upgrade.start_release(jobs={"work": job}, queues=queues)
    unsent = f"{{{rig.namespace}}}:order:{len(rig.queue)}:{rig.queue}:in:queue"
    deposit = {"name": "deposit", "key": "account", "add": 10}
    rig.publish({"name": "first", "key": "account", "add": 1, "gate": "first"})
    rig.handler.wait_started()
    wait_for("the first job to be sent", lambda: not rig.redis.exists(unsent))
    rig.publish(deposit)
    [place] = wait_for("the second job's place", lambda: rig.redis.hkeys(unsent))
    old.kill()
    wait_for("the first job to be back", lambda: rig.amqp.depth(f"{rig.queue}.ordered") == 1)
    rig.amqp.publish(f"{rig.queue}.ordered", deposit, headers={"leasehold-place": int(place)})

    with rig.amqp.channel() as channel:
        if has_copy_ended:
            # No sequencer begins while the queue has another consumer.
            channel.basic_consume(rig.queue, lambda *delivery: None)
            rig.handler.open("first")
        new = rig.start()
        if has_copy_ended:
            new.wait_settled("done", 2)
    wait_for("the new sequencer", lambda: new.metric("order_sequencer") == 1)
    rig.handler.open("first")

    rig.publish({"name": "last", "key": "account", "add": 100})
    wait_for(
        "all four messages to end", lambda: new.settled("done") + new.settled("duplicate") == 4
    )
    assert rig.state("account") == 111
