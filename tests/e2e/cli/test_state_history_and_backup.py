"""`state history`, `state export` and `state import`."""

import json
import subprocess

import pytest

from rig import BINARY, Rig, wait_for
from rig.daemon import environment

KEYED = {"write": ["${payload.key}"]}


def history(rig: Rig, key: str, *options: str) -> list[dict]:
    return rig.cli_json("state", "history", key, *options)


def name(rig: Rig, key: str) -> str:
    return f"{{{rig.namespace}}}:{key}"


@pytest.mark.parametrize("settings", [{}, {"commit": "grouped"}, {"locking": "optimistic"}])
def test_history_has_each_of_the_last_changes_once_and_newest_first(rig: Rig, settings):
    job = rig.job(history=100, id="${payload.n}", **KEYED, **settings)
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.amqp.publish_all(rig.queue, [{"key": "a", "add": 1, "n": n % 150} for n in range(200)])

    daemon.wait_settled("done", 150)
    daemon.wait_settled("duplicate", 50)
    changes = history(rig, "a")
    assert [change["value"] for change in changes] == list(range(150, 50, -1))
    runs = {(run.job["id"], run.job["fence"]) for run in rig.handler.started()}
    assert {(change["id"], change["fence"]) for change in changes} <= runs
    assert list(changes[0]) == ["at", "job", "id", "fence", "value"]
    assert history(rig, "a", "--limit", "2") == changes[:2]


def test_history_shows_an_operators_change_and_does_not_outlive_its_key_for_good(rig: Rig):
    job = rig.job(history=5, state_expiry={"cart": "1h"}, **KEYED)
    daemon = rig.start(rig.config(jobs={"work": job}))
    rig.amqp.publish_all(rig.queue, [{"key": key, "add": 1} for key in ("a", "cart")])
    daemon.wait_settled("done", 2)
    assert rig.redis.ttl(name(rig, "history:a")) == -1

    rig.cli("state", "delete", "a")
    rig.cli("state", "set", "other", "1")

    assert [(it["job"], it["value"]) for it in history(rig, "a")] == [
        ("(client)", None),
        ("work", 1),
    ]
    assert history(rig, "other") == []
    assert 0 < rig.redis.ttl(name(rig, "history:cart")) <= 3600
    assert 3600 < rig.redis.ttl(name(rig, "history:a")) <= 7 * 86400


def test_state_and_records_move_to_another_redis_with_their_expiries(rig: Rig):
    jobs = {"work": rig.job(**KEYED)}
    daemon = rig.start(rig.config(jobs=jobs))
    rig.publish({"key": "paid", "add": 5}, message_id="once")
    daemon.wait_settled("done")
    assert daemon.stop() == 0
    rig.redis.mset({name(rig, f"state:n:{n}"): n for n in range(2500)})
    odd = '{\n "big": 18446744073709551617, "text": "\u202e é"}'
    rig.cli("state", "set", "odd\n*", odd, "--expiry", "1h")
    expires = rig.redis.pexpiretime(name(rig, "state:odd\n*"))
    assert len(rig.cli_json("state", "export", "n:1")) == 1111
    backup = rig.cli("state", "export", "--records").stdout
    assert "Imported 0; 2503 were there" in rig.cli("state", "import", stdin=backup).stderr

    rig.private_redis()
    rig.config(jobs=jobs)
    first, second = (rig.cli("state", "import", stdin=backup).stderr for _ in range(2))

    assert first.startswith("Imported 2503; 0 were")
    assert second.startswith("Imported 0; 2503 were")
    assert (rig.state("n:2499"), rig.state("odd\n*")) == (2499, json.loads(odd))
    assert 0 <= rig.redis.pexpiretime(name(rig, "state:odd\n*")) - expires < 60_000
    rig.publish({"key": "paid", "add": 5}, message_id="once")
    rig.start().wait_settled("duplicate")


def test_import_overwrites_only_when_told_and_skips_what_has_expired(rig: Rig):
    rig.cli("state", "set", "a", str(2**64))
    lines = [
        {"key": "a", "value": 2**64 + 1},
        {"key": "b", "value": 1},
        {"key": "old", "value": 1, "expires_at": "2020-01-01T00:00:00Z"},
    ]
    file = rig.folder / "backup.jsonl"
    file.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))

    refused = rig.cli("state", "import", str(file), expect=1)

    assert '["a"]; add --overwrite' in refused.stderr
    assert [rig.state(key) for key in ("a", "b", "old")] == [2**64, 1, None]
    rig.cli("state", "import", str(file), "--overwrite")
    assert rig.state("a") == 2**64 + 1


@pytest.mark.parametrize(
    "bad",
    [
        '{"key": "b"}',
        '["b", 1]',
        '{"key": "", "value": 1}',
        '{"key": "b", "value": 1, "expires": "1h"}',
        '{"key": "b", "value": 1, "expires_at": "soon"}',
        '{"record": "b", "text": "1 {", "expires_at": "2999-01-01T00:00:00Z"}',
        '{"key": "b", "val',
    ],
)
def test_import_stops_at_a_bad_line_and_names_it(rig: Rig, bad):
    lines = f'{{"key": "a", "value": 1}}\n{bad}\n{{"key": "c", "value": 1}}\n'

    assert "line 2: " in rig.cli("state", "import", stdin=lines, expect=2).stderr
    assert [rig.state(key) for key in "abc"] == [1, None, None]


def test_import_waits_for_a_job_that_holds_the_key_and_shows_who_it_is(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(**KEYED)}))
    rig.publish({"key": "a", "add": 1, "gate": "end"})
    rig.handler.wait_started()
    (rig.folder / "a.jsonl").write_text('{"key": "a", "value": 7}')
    command = [BINARY, "state", "import", rig.folder / "a.jsonl", "--config", daemon.config_file]

    with subprocess.Popen(command, env=environment()) as importing:
        [waiter] = wait_for(
            "it to wait", lambda: rig.cli_json("lock", "list", "--json")[0]["waiters"]
        )
        rig.handler.open("end")

    assert "@" in waiter["id"]
    assert waiter["id"].endswith(f"pid {importing.pid}")
    assert (importing.returncode, rig.state("a")) == (1, 1)
