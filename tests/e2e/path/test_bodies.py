"""Bodies as producers really write them: odd JSON, compressed, or lacking what a key needs."""

import base64
import gzip
import json
import zlib
from decimal import Decimal

import pytest

from rig import Rig

PAY = b'{"type": "pay", "id": "p-1", "account": "a"}'


def start_typed(rig: Rig, **sections):
    pay = rig.job(type="pay", id="${payload.id}", write=["account:${payload.account}"])
    pay["retry"] = {"attempts": 2, "delay": "100ms"}
    queues = {rig.queue: {"type_from": "${payload.type}"}}
    return rig.start(rig.config(queues=queues, jobs={"pay": pay, "rest": rig.job()}, **sections))


@pytest.mark.parametrize(
    ("note", "seen"),
    [
        ('"\\ud83d"', "\ud83d"),
        ("1e999", float("inf")),
        ("[" * 140 + "]" * 140, json.loads("[" * 140 + "]" * 140)),
        ('[NaN, -Infinity, "NaN"]', [None, None, "NaN"]),
    ],
    ids=["half a surrogate pair", "a huge number", "deep nesting", "NaN"],
)
def test_a_field_that_no_template_names_changes_neither_job_nor_keys(rig: Rig, note, seen):
    start_typed(rig)

    rig.publish(b'{"note": %s, %s' % (note.encode(), PAY[1:]))

    [run] = rig.handler.wait_started()
    assert (run.job["job"], run.job["keys"]["write"]) == ("pay", ["account:a"])
    assert run.payload["note"] == seen


@pytest.mark.parametrize(
    ("body", "encoding"), [(PAY[:-5], None), (gzip.compress(PAY)[:-12], "gzip")], ids=["json", "gz"]
)
def test_a_body_that_is_cut_short_does_not_fall_to_the_job_without_a_type(rig: Rig, body, encoding):
    start_typed(rig)

    rig.publish(body, content_encoding=encoding)

    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.body, letter.headers["leasehold-reason"]) == (body, "template")
    assert "${payload.type}" in letter.headers["leasehold-error"]
    assert rig.handler.started() == []


@pytest.mark.parametrize(
    ("compress", "properties"),
    [
        (gzip.compress, {"content_encoding": "gzip"}),
        (zlib.compress, {"content_encoding": "deflate"}),
        (zlib.compress, {"headers": {"compression": "application/x-gzip"}}),
    ],
    ids=["gzip", "zlib", "Celery"],
)
def test_a_compressed_body_is_read_and_its_copies_keep_its_bytes(rig: Rig, compress, properties):
    start_typed(rig)
    payload = json.loads(PAY) | {"fail": 2}
    body = compress(json.dumps(payload).encode())

    rig.publish(body, **properties)

    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.body, letter.headers["leasehold-reason"]) == (body, "exhausted")
    first, second = rig.handler.started()
    for run in (first, second):
        assert (run.payload, run.job["keys"]["write"]) == (payload, ["account:a"])
        assert base64.b64decode(run.job["body_base64"]) == body


def test_a_body_that_inflates_past_its_bound_is_dead_and_the_next_job_runs(rig: Rig):
    daemon = rig.start(rig.config(bounds={"body": "1MiB"}))
    body = gzip.compress(b"[" + b" " * (64 << 20) + b"]", compresslevel=1)

    rig.publish(body, content_encoding="gzip")
    rig.publish({"name": "next"})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.body, letter.headers["leasehold-reason"]) == (body, "too_large")
    daemon.wait_settled("done")
    assert [run.name for run in rig.handler.started()] == ["next"]


def test_a_command_that_takes_the_body_gets_it_as_it_was_sent(rig: Rig):
    handler = {"kind": "exec", "command": ["sh", "-c", "cat > body"]}
    job = {"queue": rig.queue, "write": "${payload.account}", "handler": handler}
    daemon = rig.start(rig.config(jobs={"work": job}))
    body = gzip.compress(PAY)

    rig.publish(body, content_encoding="gzip")

    daemon.wait_settled("done")
    assert (rig.folder / "body").read_bytes() == body


def test_a_search_that_finds_nothing_keeps_the_job_from_running(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(write=["a:${payload..account}"])}))

    rig.publish({"order": {"acount": 1}})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert "payload..account matches nothing" in letter.headers["leasehold-error"]
    assert rig.handler.started() == []


def test_a_dead_letter_for_a_missing_key_is_found_by_the_jobs_id(rig: Rig):
    daemon = start_typed(rig)

    rig.publish({"type": "pay", "id": "p-2"}, message_id="other")

    daemon.wait_settled("dead")
    [letter] = rig.cli_json("dead", "list", rig.queue, "--id", "p-2", "--json")
    assert (letter["job"], letter["reason"]) == ("pay", "template")


def test_a_decimal_header_keeps_its_sign_and_its_digits(rig: Rig):
    rig.start(rig.config(jobs={"work": rig.job(write=["${headers.owed}", "${headers.tiny}"])}))

    rig.publish({}, headers={"owed": Decimal("-12.34"), "tiny": Decimal("7E-30")})

    [run] = rig.handler.wait_started()
    assert run.job["headers"] == {"owed": -12.34, "tiny": 7e-30}
    assert run.job["keys"]["write"] == ["-12.34", f"{Decimal('7E-30'):f}"]


def test_a_key_comes_from_the_first_place_that_has_it(rig: Rig):
    write = "account:${payload[1].account ?? payload[0][0] ?? 'house'}"
    rig.start(rig.config(jobs={"work": rig.job(write=write)}))

    rig.amqp.publish_all(rig.queue, [[[1], {"account": 2}], [[3], {}], [[], {}]])

    keys = {run.job["keys"]["write"][0] for run in rig.handler.wait_started(3)}
    assert keys == {"account:2", "account:3", "account:house"}


def test_an_unknown_field_of_a_follow_up_is_ignored(rig: Rig):
    daemon = rig.start()
    follow_up = {"job": "work", "payload": {"name": "next"}, "comment": "for a later version"}

    rig.publish({"reply": {"enqueue": [follow_up]}})

    daemon.wait_settled("done", 2)
    assert [run.attempt for run in rig.handler.started("next")] == [1]
