"""An action changes exactly the letters that were shown, by command and through the API."""

import base64
import gzip
import json
import os
import pty
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import BINARY, Rig, free_port, wait_for
from rig.console import Console
from rig.daemon import environment
from rig.letters import ERRORS, bury, died_at, numbers_in

# Up to 1,000 letters are copied at each reading, and more are only handed back.
SIZES = [300, 2100]


def shuffled(count: int) -> list[int]:
    return random.Random(1).sample(range(count), count)


def listed(rig: Rig, *filters: str) -> list[dict]:
    return rig.cli_json("dead", "list", rig.queue, "--json", *filters)


def numbers(rig: Rig, *filters: str) -> list[int]:
    return [letter["payload"]["n"] for letter in listed(rig, *filters)]


def spawn(rig: Rig, *arguments: str, **options) -> subprocess.Popen:
    command = [BINARY, *arguments, "--config", rig.write_config(rig.config())]
    process = rig.cleanup.enter_context(subprocess.Popen(command, env=environment(), **options))
    rig.cleanup.callback(process.kill)
    return process


@pytest.fixture
def console(rig: Rig) -> Console:
    """Its queue is paused, so that what is replayed stays to be counted."""
    console = Console(rig)
    console.post("pause", queue=rig.queue)
    return console


@pytest.mark.parametrize("count", SIZES)
def test_a_listing_is_oldest_first_and_the_same_at_every_reading(rig: Rig, count):
    bury(rig, shuffled(count))

    first, second = listed(rig), listed(rig)

    assert [letter["payload"]["n"] for letter in first] == list(range(count))
    assert first == second
    assert len({letter["letter"] for letter in first}) == count
    assert numbers(rig, "--limit", "3", "--error", "account") == [1, 4, 7]


def test_letters_are_counted_by_error_and_picked_by_time_and_by_their_ids(rig: Rig):
    bury(rig, shuffled(20))

    groups = rig.cli_json("dead", "summary", rig.queue, "--json")

    assert [(it["count"], it["error"]) for it in groups] == list(
        zip([7, 7, 6], ERRORS, strict=True)
    )
    assert (groups[1]["first"], groups[1]["last"]) == (died_at(1), died_at(19))
    assert numbers(rig, "--since", died_at(3), "--until", died_at(6)) == [3, 4, 5, 6]
    assert (numbers(rig, "--since", "1h"), len(numbers(rig, "--until", "1h"))) == ([], 20)
    assert numbers(rig, "--id", "j7 ") == [7]
    assert numbers(rig, "--letter", *(it["letter"] for it in listed(rig)[8:10])) == [8, 9]
    for bad in (["--since", "yesterday"], ["--error", ""]):
        refused = rig.cli("dead", "purge", rig.queue, "--yes", *bad, expect=2)
        assert bad[0][2:] in refused.stderr


@pytest.mark.parametrize("count", SIZES)
def test_an_action_spares_later_letters_and_does_nothing_when_repeated(rig: Rig, console, count):
    bury(rig, shuffled(count))
    found = console.get("dead", queue=rig.queue)
    group = {each["error"]: each["group"] for each in found["groups"]}
    # These claim to be older than all that was shown.
    bury(rig, range(-30, 0))

    def twice(route, **scope):
        with ThreadPoolExecutor() as pool:
            both = [pool.submit(console.post, route, search=found["search"], **scope) for _ in "12"]
        return sorted(
            answer.result().get("replayed", answer.result().get("deleted")) for answer in both
        )

    assert twice("dead/replay", group=group[ERRORS[0]]) == [0, count // 3]
    assert twice("dead/purge", group=group[ERRORS[1]]) == [0, count // 3]
    assert numbers_in(rig, rig.queue) == list(range(0, count, 3))
    assert numbers_in(rig, rig.dead_queue) == [*range(-30, 0), *range(2, count, 3)]
    assert twice("dead/purge") == [0, count // 3]
    assert numbers_in(rig, rig.dead_queue) == list(range(-30, 0))


def test_further_pages_need_no_broker_and_do_not_shift_after_an_action(rig: Rig, console):
    bury(rig, shuffled(250))
    found = console.get("dead", queue=rig.queue, error="timeout", limit=10)
    shown = [letter["letter"] for letter in found["letters"]]

    assert console.post("dead/purge", queue=rig.queue, letter=shown) == {"deleted": 10}
    assert console.post("dead/purge", queue=rig.queue, letter=[]) == {"deleted": 0}

    assert numbers_in(rig, rig.dead_queue) == [n for n in range(250) if n % 3 or n >= 30]
    rig.amqp.delete(rig.dead_queue)
    page = console.get("dead/page", search=found["search"], offset=10, limit=2)
    assert (page["matched"], [letter["id"] for letter in page["letters"]]) == (84, ["j30", "j33"])
    assert console.call("dead/purge", {"search": "forgotten"})[0] == 410
    assert console.call("delayed/run", {"search": found["search"]})[0] == 400


def test_a_replayed_job_that_dies_again_is_another_letter(rig: Rig):
    daemon = rig.start()
    rig.publish({"n": 1, "reply": {"outcome": "reject"}}, message_id="again")
    daemon.wait_settled("dead")
    [first] = listed(rig)

    rig.cli("dead", "replay", rig.queue, "--letter", first["letter"])
    daemon.wait_settled("dead", 2)

    assert "Replayed 0" in rig.cli("dead", "replay", rig.queue, "--letter", first["letter"]).stderr
    assert listed(rig)[0]["letter"] != first["letter"]


@pytest.mark.parametrize("others", [0, 1100])
def test_letters_that_are_the_same_in_all_get_ids_of_their_own(rig: Rig, others):
    bury(rig, [0, 0, 0, *range(1, others)])
    ids = [letter["letter"] for letter in listed(rig, "--id", "j0")]

    for _ in range(2):
        rig.cli("dead", "purge", rig.queue, "--yes", "--letter", ids[0])

    assert len(set(ids)) == 3
    assert [letter["letter"] for letter in listed(rig, "--id", "j0")] == ids[1:]


def test_a_confirmation_names_its_filter_and_covers_no_letter_that_came_since(rig: Rig):
    bury(rig, range(9))
    keyboard, terminal = pty.openpty()
    rig.cleanup.callback(os.close, keyboard)
    rig.cleanup.callback(os.close, terminal)
    arguments = ["dead", "purge", rig.queue, "--error", "timeout"]
    purge = spawn(rig, *arguments, stdin=terminal, stderr=subprocess.PIPE, text=True)

    question = purge.stderr.readline()
    bury(rig, [-3])
    os.write(keyboard, b"y\n")

    assert purge.wait(60) == 0
    assert 'Delete 3 dead letters of "' in question
    assert 'with error "timeout"' in question
    assert numbers_in(rig, rig.dead_queue) == [-3, 1, 2, 4, 5, 7, 8]


def test_a_replay_that_is_killed_loses_nothing_and_touches_no_other_letter(rig: Rig):
    bury(rig, shuffled(2100))
    rig.amqp.declare(rig.queue)
    chosen = set(range(0, 2100, 3))
    replay = spawn(rig, "dead", "replay", rig.queue, "--error", "timeout", "--rate", "20/s")
    wait_for("some jobs", lambda: rig.amqp.depth(rig.queue) >= 10, 120)

    replay.kill()
    rig.cli("dead", "replay", rig.queue, "--error", "timeout", timeout=120)

    assert set(numbers_in(rig, rig.queue)) == chosen
    assert numbers_in(rig, rig.dead_queue) == sorted(set(range(2100)) - chosen)


def test_a_second_reader_waits_and_is_told_so_and_then_gets_the_truth(rig: Rig, console):
    bury(rig, range(30))
    slow = spawn(rig, "dead", "replay", rig.queue, "--error", "account", "--rate", "1/m")
    wait_for("its first job", lambda: rig.amqp.depth(rig.queue) == 1)

    second = spawn(rig, "dead", "list", rig.queue, stderr=subprocess.PIPE, text=True)
    with ThreadPoolExecutor() as pool:
        third = pool.submit(console.get, "dead", queue=rig.queue, error="timeout")
        assert "Waiting for another reader" in second.stderr.readline()
        wait_for(
            "the API to wait",
            lambda: (console.get("dead/progress", queue=rig.queue) or {}).get("waiting"),
        )
        wait_for(
            "the count to say so", lambda: console.get("status")["queues"][0]["dead_being_read"]
        )
        slow.kill()

    assert third.result()["matched"] == 10
    assert "Listed 29 of 29" in second.stderr.read()


def test_a_letter_whose_job_is_cancelled_stays_and_the_operator_is_told(rig: Rig):
    bury(rig, range(3))
    rig.cli("cancel", "work", "j1")

    told = rig.cli("dead", "replay", rig.queue).stderr

    assert "Replayed 2 of 3" in told
    assert 'is cancelled: work "j1"' in told
    assert (numbers_in(rig, rig.queue), numbers_in(rig, rig.dead_queue)) == ([0, 2], [1])


def test_letters_are_replayed_while_redis_is_down(rig: Rig):
    bury(rig, range(3))
    rig.config(redis={"url": f"redis://127.0.0.1:{free_port()}"})

    assert "Redis did not answer" in rig.cli("dead", "replay", rig.queue).stderr
    assert numbers_in(rig, rig.queue) == [0, 1, 2]


def test_a_compressed_body_is_inflated_and_a_binary_one_is_labelled(rig: Rig, console):
    packed = gzip.compress(b'{"to": "ada"}')
    rig.amqp.publish(rig.dead_queue, packed, content_encoding="gzip")
    rig.amqp.publish(rig.dead_queue, b"\xff\x00")

    inflated, binary = listed(rig)
    shown = rig.cli("dead", "list", rig.queue).stdout

    assert (inflated["payload"], base64.b64decode(inflated["body_base64"])) == (
        {"to": "ada"},
        packed,
    )
    assert (binary["payload"], binary["body_base64"]) == (None, "/wA=")
    assert 'payload  {"to": "ada"}' in shown
    assert "binary   2 bytes" in shown
    inflated, binary = console.get("dead", queue=rig.queue)["letters"]
    assert (json.loads(inflated["body"]), binary["body_kind"]) == ({"to": "ada"}, "binary")


@pytest.mark.parametrize("count", SIZES)
def test_the_letters_that_a_replay_leaves_keep_their_order_in_the_queue(rig: Rig, count):
    assert rig.start().stop() == 0
    bury(rig, range(count))

    rig.cli("dead", "replay", rig.queue, "--error", ERRORS[0])

    left = [number for number in range(count) if number % 3]
    assert [letter.payload["n"] for letter in rig.amqp.take(rig.dead_queue, len(left))] == left
