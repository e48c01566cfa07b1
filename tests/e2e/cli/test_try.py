"""`try`: one job through its real handler, with no server."""

import json

import pytest

from rig import EXAMPLES, ROOT, Rig, free_port, published


@pytest.fixture
def no_servers() -> dict:
    nowhere = f"127.0.0.1:{free_port()}"
    return {"amqp": {"url": f"amqp://{nowhere}"}, "redis": {"url": f"redis://{nowhere}"}}


def test_try_prints_the_keys_the_document_and_the_reply(rig: Rig, no_servers):
    config = published.example(rig, "python") | no_servers
    state = '{"visits:/home": 41}'

    shown = rig.cli("try", "visit", '{"page": "/home"}', "--state", state, config=config).stdout

    for part in ('"write":["visits:/home"]', '"state":{"visits:/home":41}', '"visits:/home":42'):
        assert part in "".join(shown.split())


def test_try_runs_a_rust_handler(rig: Rig):
    transfer = json.dumps({"transfer_id": "t", "from": "a", "to": "b", "amount": 5})
    config = ROOT / "examples/bank/rust.toml"
    shown = rig.cli("try", "transfer", transfer, config=config, binary=EXAMPLES / "bank").stdout
    assert '"account:a":-5' in "".join(shown.split())


@pytest.mark.parametrize(
    ("payload", "said"),
    [
        ({"key": "a", "reply": {"outcome": "reject", "error": "no account"}}, "no account"),
        ({"key": "a", "reply": {"state": {"not-mine": 1}}}, "not-mine"),
        ({"key": "a", "gate": "never"}, "flush"),
        ({}, "${payload.key}"),
    ],
    ids=["rejected", "foreign key", "timeout", "template"],
)
def test_try_fails_where_the_daemon_would_and_says_why(rig: Rig, no_servers, payload, said):
    rig.config(jobs={"work": rig.job(write=["${payload.key}"], timeout="3s")}, **no_servers)

    done = rig.cli("try", "work", json.dumps(payload), expect=None)

    assert done.returncode != 0 and said in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("handler", "said"),
    [
        ({"kind": "process", "command": ["sh", "-c", "echo no database >&2"]}, "no database"),
        ({"kind": "http", "url": f"http://127.0.0.1:{free_port()}"}, "refused"),
    ],
    ids=["process", "http"],
)
def test_try_does_not_wait_for_a_handler_that_is_down(rig: Rig, no_servers, handler, said):
    rig.config(jobs={"work": {"queue": rig.queue, "handler": handler}}, **no_servers)
    assert said in rig.cli("try", "work", "{}", expect=1).stderr
