"""Dead letters, and `dead list`, `dead replay` and `dead purge`."""

import os
import pty
import subprocess
import time
from datetime import UTC, datetime

import pytest

from rig import BINARY, Rig, wait_for
from rig.daemon import environment

REJECT = {"outcome": "reject", "error": "no such account"}


@pytest.fixture
def graveyard(rig: Rig) -> None:
    """Three dead letters of two jobs and two reasons, with no daemon left running."""
    once = {"attempts": 1}
    jobs = {name: rig.job(type=name, retry=once) for name in ("mail", "bill")}
    daemon = rig.start(rig.config(jobs=jobs))
    rig.publish({"to": "ada", "reply": REJECT}, type="mail", message_id="m1")
    rig.publish({"to": "bob", "fail": 1}, type="mail", message_id="m2")
    rig.publish({"to": "eve", "reply": REJECT}, type="bill", message_id="b1")
    daemon.wait_settled("dead", 3)
    assert daemon.stop() == 0


def listed(rig: Rig, *filters: str) -> list[str]:
    return sorted(
        each["id"] for each in rig.cli_json("dead", "list", rig.queue, "--json", *filters)
    )


def bury(rig: Rig, count: int) -> None:
    daemon = rig.start()
    rig.amqp.publish_all(rig.queue, [{"n": n, "reply": REJECT} for n in range(count)])
    daemon.wait_settled("dead", count)
    assert daemon.stop() == 0


def test_a_dead_letter_keeps_its_body_and_properties_and_says_why_it_died(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(retry={"attempts": 2, "delay": "100ms"})}))
    body = b'{ "fail": 9,  "price": 1.10 }'
    properties = {"message_id": "m", "correlation_id": "c", "type": "t", "app_id": "shop"}
    before = datetime.now(UTC).replace(microsecond=0)

    rig.publish(body, headers={"tenant": "acme"}, **properties)

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.body == body
    assert {name: getattr(letter.properties, name) for name in properties} == properties
    assert letter.headers["tenant"] == "acme"
    assert letter.headers["leasehold-reason"] == "exhausted"
    assert letter.headers["leasehold-error"] == "failed attempt 2"
    assert letter.headers["leasehold-attempts"] == 2
    died = datetime.fromisoformat(letter.headers["leasehold-died-at"])
    assert before <= died <= datetime.now(UTC)


def test_a_rejected_job_is_not_retried(rig: Rig):
    rig.start()

    rig.publish({"reply": REJECT})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "rejected"
    assert letter.headers["leasehold-error"] == "no such account"
    assert letter.headers["leasehold-attempts"] == len(rig.handler.started()) == 1


def test_list_filters_by_job_reason_and_id(rig: Rig, graveyard):
    assert listed(rig) == ["b1", "m1", "m2"]
    assert listed(rig, "--job", "mail") == ["m1", "m2"]
    assert listed(rig, "--reason", "rejected") == ["b1", "m1"]
    assert listed(rig, "--id", "m2") == ["m2"]
    assert listed(rig, "--job", "mail", "--reason", "rejected") == ["m1"]
    assert listed(rig, "--id", "unknown") == []


def test_list_shows_people_the_error_and_the_payload(rig: Rig, graveyard):
    shown = rig.cli("dead", "list", rig.queue, "--id", "b1").stdout

    assert all(text in shown for text in ("b1", "bill", "rejected", "no such account", "eve"))


def test_list_shows_control_characters_as_text(rig: Rig):
    daemon = rig.start()
    rig.publish({"reply": {"outcome": "reject", "error": "\x1b[2Jgone"}}, message_id="\x1b[31m")
    daemon.wait_settled("dead")

    shown = rig.cli("dead", "list", rig.queue).stdout

    assert "gone" in shown
    assert "\x1b" not in shown


def test_replay_moves_only_what_the_filter_matches(rig: Rig, graveyard):
    rig.cli("dead", "replay", rig.queue, "--job", "mail")

    assert listed(rig) == ["b1"]
    replayed = rig.amqp.take(rig.queue, 2)
    assert sorted(message.properties.message_id for message in replayed) == ["m1", "m2"]
    assert not any("leasehold-reason" in message.headers for message in replayed)


def test_replay_ends_though_its_jobs_die_again(rig: Rig, graveyard):
    daemon = rig.start()

    rig.cli("dead", "replay", rig.queue, "--rate", "5/s")

    daemon.wait_settled("dead", 3)
    assert listed(rig) == ["b1", "m1", "m2"]
    assert len(rig.handler.started()) == 6


def test_replay_keeps_to_its_rate(rig: Rig):
    bury(rig, 21)
    began = time.monotonic()

    rig.cli("dead", "replay", rig.queue, "--rate", "10/s")

    assert time.monotonic() - began >= 1
    assert (rig.amqp.depth(rig.queue), rig.amqp.depth(rig.dead_queue)) == (21, 0)


def test_replay_removes_no_letter_that_the_work_queue_refused(rig: Rig):
    bury(rig, 5)
    rig.amqp.delete(rig.queue)
    rig.amqp.declare(rig.queue, "classic", max_length=2, overflow="reject-publish")

    rig.cli("dead", "replay", rig.queue, expect=1)

    wait_for("the other three letters", lambda: rig.amqp.depth(rig.dead_queue) >= 3)
    kept = rig.amqp.take(rig.queue, 2) + rig.amqp.take(
        rig.dead_queue, rig.amqp.depth(rig.dead_queue)
    )
    assert {message.payload["n"] for message in kept} == set(range(5))


def test_purge_with_nobody_to_ask_deletes_nothing_without_yes(rig: Rig, graveyard):
    refused = rig.cli("dead", "purge", rig.queue, expect=None)
    assert refused.returncode != 0
    assert "--yes" in refused.stderr
    assert len(listed(rig)) == 3

    rig.cli("dead", "purge", rig.queue, "--yes")
    assert listed(rig) == []


@pytest.mark.parametrize(("answer", "left"), [(b"n\n", 3), (b"\n", 3), (b"y\n", 0)])
def test_purge_asks_on_a_terminal(rig: Rig, graveyard, answer, left):
    keyboard, terminal = pty.openpty()
    rig.cleanup.callback(os.close, keyboard)
    rig.cleanup.callback(os.close, terminal)
    os.write(keyboard, answer)
    command = [BINARY, "dead", "purge", rig.queue, "--config", rig.daemons[0].config_file]

    subprocess.run(command, stdin=terminal, stderr=terminal, env=environment(), timeout=60)

    assert len(listed(rig)) == left


def test_a_queue_that_has_no_dead_letter_queue_is_named(rig: Rig):
    misspelt = rig.new_queue("wrok")

    refused = rig.cli("dead", "list", misspelt, expect=None)

    assert refused.returncode != 0
    assert misspelt in refused.stderr
    assert not rig.amqp.exists(f"{misspelt}.dead")
