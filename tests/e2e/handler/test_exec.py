"""The `exec` handler: what a command is given, and what its end means."""

import base64
import json
import random

import pytest

from rig import Daemon, Rig

TWO_QUICK_ATTEMPTS = {"attempts": 2, "delay": "100ms"}


def start(rig: Rig, script: str, handler=None, env=None, **job) -> Daemon:
    handler = {"kind": "exec", "command": ["sh", "-c", script, "sh"], **(handler or {})}
    job = {"queue": rig.queue, "retry": TWO_QUICK_ATTEMPTS, "handler": handler, **job}
    return rig.start(rig.config(jobs={"work": job}), env=env)


def test_a_binary_body_reaches_the_command_byte_for_byte(rig: Rig):
    daemon = start(rig, "cat > body")
    body = random.Random(1).randbytes(256 * 1024)

    rig.publish(body)

    daemon.wait_settled("done")
    assert (rig.folder / "body").read_bytes() == body


@pytest.mark.parametrize("script", ["true", "cat", "cat >&2"])
def test_a_command_may_ignore_or_echo_a_body_larger_than_a_pipe(rig: Rig, script):
    daemon = start(rig, script)
    rig.publish(b"x" * 1_000_000)
    daemon.wait_settled("done")
    assert len(daemon.output()) < 50_000


def test_the_environment_has_the_jobs_facts_and_none_of_the_daemons_settings(rig: Rig):
    (rig.folder / "inside").mkdir()
    daemon = start(
        rig,
        "env -0 > env",
        {"env": {"Mixed_Case": "set"}, "dir": "inside"},
        env={"LEASEHOLD__POOL__CONCURRENCY": "3", "INHERITED": "yes"},
        id="${payload.id}",
        write=["key"],
    )

    rig.publish({"id": "a b\n$(touch x); é\0"})

    daemon.wait_settled("done")
    entries = (rig.folder / "inside/env").read_text().split("\0")[:-1]
    env = dict(entry.split("=", 1) for entry in entries)
    assert (env["LEASEHOLD_JOB"], env["LEASEHOLD_ATTEMPT"]) == ("work", "1")
    assert env["LEASEHOLD_JOB_ID"] == "a b\n$(touch x); é%00"
    assert len(env["LEASEHOLD_IDEMPOTENCY_KEY"]) == 22
    assert 0 < int(env["LEASEHOLD_FENCE"]) < 2**53
    assert (env["Mixed_Case"], env["INHERITED"]) == ("set", "yes")
    assert not [name for name in env if name.startswith("LEASEHOLD__")]


@pytest.mark.parametrize(
    ("ending", "handler", "reason", "attempts", "error"),
    [
        ("exit 65", {}, "rejected", 1, "code 65"),
        ("exit 1", {}, "exhausted", 2, "code 1"),
        ("exit 3", {"reject_on": [3, 5]}, "rejected", 1, "code 3"),
        ("exit 65", {"reject_on": [3, 5]}, "exhausted", 2, "code 65"),
        ("kill -KILL $$", {}, "exhausted", 2, "SIGKILL"),
    ],
)
def test_a_failure_is_retried_or_rejected_and_keeps_its_last_output(
    rig: Rig, ending, handler, reason, attempts, error
):
    daemon = start(rig, f"seq 2000 >&2; printf 'no such account' >&2; {ending}", handler)

    rig.publish({}, message_id="m-1")

    headers = rig.amqp.take(rig.dead_queue)[0].headers
    assert (headers["leasehold-reason"], headers["leasehold-attempts"]) == (reason, attempts)
    assert error in headers["leasehold-error"]
    assert headers["leasehold-error"].endswith("2000\nno such account")
    daemon.wait_log(message="no such account", job="work", id="m-1", stream="stderr")


def test_with_input_job_a_reply_among_other_output_is_committed(rig: Rig):
    reply = json.dumps({"outcome": "done", "state": {"key": {"n": 1}}}, indent=2)
    script = f"cat > job; echo starting; echo '{reply}'"
    daemon = start(rig, script, {"input": "job"}, write=["key"])

    rig.publish({"a": 1})

    daemon.wait_settled("done")
    job = json.loads((rig.folder / "job").read_text())
    assert (job["payload"], job["state"]) == ({"a": 1}, {"key": None})
    assert rig.cli_json("state", "get", "key") == [{"n": 1}]
    daemon.wait_log(message="starting", stream="stdout")


def test_with_input_job_no_reply_means_done(rig: Rig):
    daemon = start(rig, "echo all is well", {"input": "job"})
    rig.publish({})
    daemon.wait_settled("done")


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("""echo '{"state": {"key": 1}}'""", "malformed"),
        ("""echo '{"outcome": "done", "state": {"key": 1}}'; exit 1""", "code 1"),
    ],
)
def test_a_malformed_reply_or_a_failed_command_commits_nothing(rig: Rig, script, error):
    start(rig, script, {"input": "job"}, write=["key"])

    rig.publish({})

    assert error in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
    assert rig.state("key") is None


def test_with_input_argument_the_body_is_the_last_argument_in_base64(rig: Rig):
    daemon = start(rig, 'printf %s "$1" > argument', {"input": "argument"})
    body = bytes(range(256))

    rig.publish(body)
    daemon.wait_settled("done")
    assert (rig.folder / "argument").read_bytes() == base64.b64encode(body)

    rig.publish(b"x" * 3_000_000)
    headers = rig.amqp.take(rig.dead_queue)[0].headers
    assert headers["leasehold-reason"] == "rejected"
    assert 'input = "body"' in headers["leasehold-error"]


def test_jobs_wait_while_the_command_cannot_be_started(rig: Rig):
    script = rig.folder / "job.sh"
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    daemon = start(rig, "", {"command": ["./job.sh"]}, retry={"attempts": 1})
    away = script.rename(rig.folder / "away")

    rig.publish({})
    daemon.wait_metric("handler_up", 0)
    daemon.wait_log("./job.sh")
    away.rename(script)

    daemon.wait_settled("done")
    daemon.wait_metric("handler_up", 1)
