"""What handlers print and send: it is logged whole, and holds up no other job. Nor does the log."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from rig import BINARY, Daemon, Rig, free_port, wait_for
from rig.daemon import environment
from rig.endpoint import Answer, Endpoint

both_kinds = pytest.mark.parametrize("kind", ["process", "exec"])
DONE = """echo '{"seq":1,"outcome":"done"}'"""


class PipedDaemon(Daemon):
    """Its stdout and stderr are one pipe, which is not read until `read_on`."""

    def __init__(self, rig: Rig, jobs: dict) -> None:
        self._address = f"127.0.0.1:{free_port()}"
        self.config_file = rig.write_config(rig.config(jobs=jobs, admin={"listen": self._address}))
        self.log_file = rig.folder / "piped.log"
        self.log_file.touch()
        self.process = subprocess.Popen(
            [BINARY, "run", "--config", self.config_file],
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        rig.daemons.append(self)
        wait_for("the daemon to be ready", self.is_listening_and_ready)

    def is_listening_and_ready(self) -> bool:
        with suppress(ConnectionError):
            return self.is_ready()
        return False

    def read_on(self) -> None:
        def copy() -> None:
            assert self.process.stdout
            with self.log_file.open("wb", buffering=0) as log:
                log.writelines(self.process.stdout)

        threading.Thread(target=copy, daemon=True).start()


def shell(rig: Rig, kind: str, script: str, **handler) -> dict:
    command = ["sh", "-c", f"read -r job; {script}; read -r job; exit 0"]
    return {"queue": rig.queue, "handler": {"kind": kind, "command": command, **handler}}


def test_a_stderr_that_nobody_reads_costs_no_lease_and_its_dropped_lines_are_counted(rig: Rig):
    held = rig.job(queue=rig.new_queue("held"), write=["a"], lease="3s")
    daemon = PipedDaemon(rig, {"held": held, "loud": shell(rig, "exec", "seq 10000")})
    rig.amqp.publish(held["queue"], {"gate": "go", "add": 1})
    rig.handler.wait_started()

    rig.publish({})
    daemon.wait_settled("done", job_name="loud")
    rig.amqp.publish(held["queue"], {"sleep": 3.5, "add": 1})
    rig.handler.open("go")

    daemon.wait_settled("done", 2, job_name="held")
    assert (rig.state("a"), len(rig.handler.started())) == (2, 2)
    dropped = daemon.metric("log_lines_dropped_total")
    daemon.read_on()
    assert daemon.wait_log("log lines were dropped")["lines"] == dropped
    assert 10_000 - dropped <= len(daemon.logs(stream="stdout")) < 10_000


def test_a_stderr_that_nobody_reads_does_not_hold_up_the_exit(rig: Rig):
    daemon = PipedDaemon(rig, {"loud": shell(rig, "exec", "seq 10000")})
    rig.publish({})
    daemon.wait_settled("done")
    assert daemon.stop() == 0


@pytest.mark.parametrize(
    ("kind", "handler"), [("process", {}), ("exec", {}), ("exec", {"input": "job"})]
)
def test_a_burst_of_output_is_logged_whole_and_so_is_the_last_line(rig: Rig, kind, handler):
    job = shell(rig, kind, f"seq 20000; {DONE}", **handler)
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.publish({})

    daemon.wait_settled("done")
    assert daemon.stop() == 0
    printed = [line["message"] for line in daemon.logs(stream="stdout")]
    assert printed[:20_000] == [str(n) for n in range(1, 20_001)]
    assert daemon.logs()[-1]["message"] == "stopped"


def work_by_thread(daemon: Daemon) -> dict[str, int]:
    """The CPU time, in nanoseconds, of the threads of each name."""
    work: dict[str, int] = {}
    for thread in Path(f"/proc/{daemon.process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            name = (thread / "comm").read_text().strip()
            work[name] = work.get(name, 0) + int((thread / "schedstat").read_text().split()[0])
    return work


def assert_the_work_was_apart_from_renewals(daemon: Daemon, before: dict[str, int]) -> None:
    work = {name: time - before.get(name, 0) for name, time in work_by_thread(daemon).items()}
    apart = work.get("handler-io", 0) + work.get("logs", 0)
    assert apart > sum(work.values()) / 2, work


@both_kinds
def test_a_child_that_prints_without_end_is_read_apart_from_renewals(rig: Rig, kind):
    other = rig.job(queue=rig.new_queue("other"), write=["a"], lease="3s")
    daemon = rig.start(rig.config(jobs={"loud": shell(rig, kind, "yes"), "other": other}))
    before = work_by_thread(daemon)

    rig.publish({})
    wait_for("a flood", lambda: os.path.getsize(daemon.log_file) > 5_000_000)

    assert_the_work_was_apart_from_renewals(daemon, before)
    rig.amqp.publish_all(other["queue"], [{"add": 1, "print": "mine"}] * 20)
    daemon.wait_settled("done", 20)
    assert daemon.metric("leases_lost_total") == daemon.metric("log_lines_dropped_total") == 0


@pytest.mark.parametrize("kind", ["process", "exec", "http"])
def test_large_documents_and_replies_are_handled_apart_from_renewals(rig: Rig, kind):
    reply = json.dumps({"seq": 1, "outcome": "done", "ignored": [[0]] * 1_000_000})
    (rig.folder / "reply").write_text(reply + "\n")
    script = "import sys; sys.stdin.readline(); print(open('reply').read(), flush=True)"
    handler = {"command": [sys.executable, "-c", script]}
    if kind == "http":
        endpoint = rig.cleanup.enter_context(Endpoint(Answer(200, body=reply.encode())))
        handler = {"url": endpoint.url}
    handler |= {"kind": kind} if kind == "process" else {"kind": kind, "input": "job"}
    daemon = rig.start(rig.config(jobs={"work": {"queue": rig.queue, "handler": handler}}))
    before = work_by_thread(daemon)

    rig.publish([[0]] * 200_000)

    # Each look at the metrics is work for the thread that renews.
    wait_for("the job", lambda: daemon.settled("done"), every=0.5)
    assert_the_work_was_apart_from_renewals(daemon, before)


@pytest.mark.parametrize(("kind", "handler"), [("process", {}), ("exec", {"input": "job"})])
def test_a_reply_counts_after_text_with_no_newline(rig: Rig, kind, handler):
    reply = json.dumps({"seq": 1, "outcome": "done", "state": {"a": "}"}})
    job = shell(rig, kind, f"printf working...; echo '{reply}'", **handler)
    job |= {"write": ["a"], "timeout": "5s", "retry": {"attempts": 1}}
    daemon = rig.start(rig.config(jobs={"work": job}))

    rig.publish({})

    daemon.wait_settled("done")
    assert rig.state("a") == "}"
    daemon.wait_log(message="working...", stream="stdout")
