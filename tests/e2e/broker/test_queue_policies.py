"""Policies that were meant for a work queue, and match its dead letters and delay queues too."""

import re
import subprocess
import time

import pytest

from rig import BINARY, Rig, wait_for
from rig.daemon import environment
from rig.other_version import OtherVersion

pytestmark = pytest.mark.xdist_group("managed")

REJECT = {"outcome": "reject", "error": "no"}


def fill_dead_letters(rig: Rig, count: int) -> None:
    rig.amqp.declare(rig.dead_queue, delivery_limit=1_000_000_000)
    letters = ({"n": n, "padding": "x" * 1000} for n in range(count))
    rig.amqp.publish_all(rig.dead_queue, letters, headers={"leasehold-reason": "rejected"})


def listed(rig: Rig, *options: str) -> list[int]:
    letters = rig.cli_json("dead", "list", rig.queue, "--json", *options)
    return [letter["payload"]["n"] for letter in letters]


@pytest.mark.parametrize(
    ("limit", "count", "exact", "managed"),
    [(5, 100, False, False), (0, 100, True, False), (2, 1100, False, False), (1, 100, True, True)],
    ids=["few", "exact-name", "many", "management"],
)
def test_reading_loses_no_dead_letter_under_a_delivery_limit(
    rig: Rig, vhost, limit, count, exact, managed
):
    pattern = f"^{re.escape(rig.dead_queue)}$" if exact else f"^{rig.queue}"
    vhost.set_policy(pattern, {"delivery-limit": limit})
    rig.config(amqp={"management_url": vhost.management_url if managed else None})
    fill_dead_letters(rig, count)

    oldest = [listed(rig, "--limit", "3") for _ in range(limit + 2)]

    assert listed(rig) == list(range(count))
    assert oldest == [[0, 1, 2]] * (limit + 2)


def test_no_other_way_of_passing_over_dead_letters_loses_one(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.queue}", {"delivery-limit": 0})
    fill_dead_letters(rig, 300)
    config = rig.write_config(rig.config())

    rig.cli("dead", "replay", rig.queue, "--reason", "crashed")
    rig.cli("dead", "purge", rig.queue, "--reason", "crashed", "--yes")
    command = [BINARY, "dead", "list", rig.queue, "--config", config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as head:
        head.stdout.readline()
        head.stdout.close()

    assert head.returncode == 141
    assert listed(rig) == list(range(300))


def test_a_dead_letter_reads_the_same_after_it_was_copied(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.dead_queue}", {"delivery-limit": 0})
    daemon = rig.start()
    rig.publish({"reply": REJECT}, message_id="ours", headers={"tenant": "acme"}, priority=3)
    daemon.wait_settled("dead")
    assert daemon.stop() == 0
    rig.publish({}, message_id="the broker's", user_id="guest", expiration="1")
    wait_for("the broker's letter", lambda: rig.amqp.depth(rig.dead_queue) == 2)

    first, *later = (rig.cli_json("dead", "list", rig.queue, "--json") for _ in range(3))

    # The broker dates a death only to the second, so either may be the older.
    assert sorted(letter["reason"] for letter in first) == ["expired", "rejected"]
    assert later == [first, first]


@pytest.mark.parametrize(("count", "managed"), [(10, True), (1100, False)])
def test_dead_letters_that_are_known_to_be_safe_are_not_copied(rig: Rig, vhost, count, managed):
    rig.config(amqp={"management_url": vhost.management_url if managed else None})
    fill_dead_letters(rig, count)

    assert listed(rig, "--limit", "1") == [0]

    assert "leasehold-error" not in rig.amqp.take(rig.dead_queue)[0].headers
    assert vhost.queues() == [rig.dead_queue]


def test_in_an_alarm_dead_letters_are_read_only_if_that_needs_no_copy(rig: Rig, vhost, set_alarm):
    fill_dead_letters(rig, 3)
    set_alarm(True)

    refused = rig.cli("dead", "list", rig.queue, expect=1)

    assert "rabbitmq-diagnostics alarms" in refused.stderr
    rig.config(amqp={"management_url": vhost.management_url})
    assert listed(rig) == [0, 1, 2]


@pytest.mark.parametrize(
    "policy",
    [{"message-ttl": 500}, {"dead-letter-routing-key": "parked.jobs"}],
    ids=["message-ttl", "routing-key"],
)
def test_a_delayed_job_runs_once_and_never_early(rig: Rig, vhost, policy):
    vhost.set_policy(f"^{rig.queue}", policy)
    daemon = rig.start()
    began = time.time()

    rig.cli("enqueue", "work", '{"name": "delayed"}', "--delay", "4500ms")
    rig.publish({"name": "retried", "fail": 1, "after": "4500ms"})

    daemon.wait_settled("done", 2)
    [delayed], [failed, retried] = rig.handler.started("delayed"), rig.handler.started("retried")
    assert (delayed.attempt, retried.attempt) == (1, 2)
    assert delayed.started - began >= 4.5
    assert retried.started - failed.finished >= 4.5
    assert retried.job["routing_key"] == rig.queue


def test_a_job_that_was_not_delayed_runs_at_once_whatever_its_senders_clock_says(rig: Rig):
    daemon = rig.start()

    rig.publish({}, headers={"leasehold-due": int(time.time() + 3600) * 1000})

    daemon.wait_settled("done")


def test_queues_that_would_expire_are_kept_alive_once_the_policy_is_seen(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.queue}", {"expires": 3000})
    daemon = rig.start(rig.config(amqp={"management_url": vhost.management_url}))

    # The broker looks for unused queues every five seconds.
    rig.publish({"fail": 1, "after": "12800ms"})
    rig.publish({"reply": REJECT})

    daemon.wait_settled("done")
    assert rig.amqp.depth(rig.dead_queue) == 1


def test_a_delay_queue_that_vanishes_is_reported_and_then_kept_alive(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.queue}.delay", {"expires": 4500})
    daemon = rig.start()
    rig.publish({"fail": 1, "after": "100ms"})

    daemon.wait_log("has vanished", level="ERROR")

    rig.publish({"name": "later", "fail": 1, "after": "12800ms"})
    rig.handler.wait_finished(2, name="later")


def test_an_expires_that_cannot_be_read_deletes_only_the_spare_delay_queue(rig: Rig, vhost):
    vhost.set_policy(f"^{rig.queue}.delay", {"expires": 15_000})
    daemon = rig.start()

    rig.publish({"fail": 1, "after": "28s"})

    rig.handler.wait_finished(2, timeout=45)
    [vanished] = daemon.logs("has vanished")
    assert f"{rig.queue}.delay.51200" in vanished["message"]


def test_renewing_makes_no_job_late_on_rabbitmq_3(rig: Rig):
    old_broker = rig.cleanup.enter_context(OtherVersion(rig.amqp.url, "3.13.7"))
    daemon = rig.start(rig.config(amqp={"url": old_broker.url}))

    rig.publish({"fail": 1, "after": "20s"})

    failed, retried = rig.handler.wait_finished(2)
    assert retried.started - failed.finished >= 20
    # The job is sent on early and delayed again, as it would be put back behind younger ones.
    assert daemon.settled("deferred") >= 1
