"""Children of `process` and `exec` handlers: how they start, are stopped, and end."""

import os
import signal
import sys
from pathlib import Path

import pytest

from rig import Daemon, Rig, wait_for

ONE_ATTEMPT = {"attempts": 1}
both_kinds = pytest.mark.parametrize("kind", ["process", "exec"])

REPLY = """print(json.dumps({"seq": job["seq"], "outcome": "done"}), flush=True)"""
TAKES_NOTICES = """print('{"notices": ["drain"]}', flush=True)"""
IGNORES_TERM = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"
KILLED = "has not exited in time"
# Takes a job, and leaves a grandchild that ignores TERM and holds none of the daemon's pipes.
STUBBORN = """read -r job
sh -c 'trap "" TERM; echo $PPID $$ > pids.new; mv pids.new pids; exec sleep 120' <&- >&- 2>&- &
"""


def shell(kind: str, script: str) -> dict:
    return {"kind": kind, "command": ["sh", "-c", script]}


def python(for_each_job: str, first: str = "") -> dict:
    loop = f"for job in map(json.loads, sys.stdin): {for_each_job}"
    script = f"import json, os, sys\n{first}\n{loop}"
    return {"kind": "process", "command": [sys.executable, "-I", "-S", "-c", script]}


def start(rig: Rig, handler: dict, **job) -> Daemon:
    job = {"queue": rig.queue, "handler": handler, "retry": ONE_ATTEMPT, **job}
    return rig.start(rig.config(jobs={"work": job}))


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def family(rig: Rig) -> list[int]:
    """The child and the grandchild of STUBBORN."""
    wait_for("the grandchild", (rig.folder / "pids").exists)
    return [int(pid) for pid in (rig.folder / "pids").read_text().split()]


def last_error(rig: Rig) -> str:
    return rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]


@both_kinds
def test_a_stopped_jobs_whole_group_is_gone_before_its_keys_are_released(rig: Rig, kind):
    stuck = {"queue": rig.queue, "handler": shell(kind, STUBBORN + "wait"), "retry": ONE_ATTEMPT}
    jobs = {
        "stuck": {**stuck, "write": ["key"], "timeout": "2s"},
        "next": rig.job(queue=rig.new_queue("next"), write=["key"]),
    }
    rig.start(rig.config(jobs=jobs))
    rig.publish({})
    pids = family(rig)

    rig.amqp.publish(jobs["next"]["queue"], {})

    rig.handler.wait_started()
    assert not any(map(is_running, pids))


@both_kinds
def test_a_stopped_child_gets_term_and_time_to_clean_up(rig: Rig, kind):
    script = "trap 'sleep 0.2; echo cleaned up; exit 0' TERM; read -r job; sleep 120 & wait"
    start(rig, shell(kind, script), timeout="2s")
    rig.publish({})
    assert "cleaned up" in last_error(rig)


@both_kinds
def test_children_and_grandchildren_do_not_outlive_a_killed_daemon(rig: Rig, kind):
    daemon = start(rig, shell(kind, STUBBORN + "wait"))
    rig.publish({})
    pids = family(rig)
    assert all(map(is_running, pids))

    daemon.kill()

    wait_for("both to end", lambda: not any(map(is_running, pids)))


def test_what_a_command_leaves_running_ends_with_its_job(rig: Rig):
    daemon = start(rig, shell("exec", STUBBORN + "until [ -e pids ]; do sleep 0.02; done"))
    rig.publish({})
    daemon.wait_settled("done")
    assert not any(map(is_running, family(rig)))


def test_ctrl_c_drains_a_running_job_and_then_ends_its_child(rig: Rig):
    daemon = rig.start()
    rig.publish({"gate": "go"})
    [run] = rig.handler.wait_started()

    os.killpg(daemon.process.pid, signal.SIGINT)  # As a terminal does.
    daemon.wait_unready()
    rig.handler.open("go")

    assert daemon.wait_exit() == 0
    assert (len(rig.handler.finished()), rig.amqp.depth(rig.queue)) == (1, 0)
    assert not is_running(run.pid)


@both_kinds
def test_a_command_that_does_not_exist_fails_at_start_up_by_name(rig: Rig, kind):
    job = {"queue": rig.queue, "handler": {"kind": kind, "command": ["no-such-program"]}}
    stderr = rig.cli("run", config=rig.config(jobs={"work": job}), expect=2).stderr
    assert "no-such-program" in stderr
    assert "jobs.work.handler" in stderr


@pytest.mark.parametrize("failure", ["sys.exit('no database')", "import no_database"])
def test_a_child_that_dies_at_start_up_backs_off_and_spends_no_attempt(rig: Rig, failure):
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(rig.queue, [{}] * 5)
    daemon = start(rig, python(REPLY, f"if not os.path.exists('mended'): {failure}"))

    daemon.wait_metric("handler_up", 0)
    wait_for("four deaths", lambda: len(daemon.logs("a child ended")) >= 4)
    deaths = daemon.logs("a child ended", job="work")
    assert "database" in deaths[0]["error"]
    assert deaths[3]["pause_ms"] > deaths[0]["pause_ms"]
    (rig.folder / "mended").touch()

    daemon.wait_settled("done", 5)
    daemon.wait_metric("handler_up", 1)


def test_a_job_that_crashes_every_child_still_runs_out_of_attempts(rig: Rig):
    retry = {"attempts": 4, "delay": "100ms"}
    daemon = start(rig, python(f"job['payload']['sku']; {REPLY}"), retry=retry)

    rig.publish({})
    assert last_error(rig).endswith("KeyError: 'sku'")

    rig.publish({"sku": 1})
    daemon.wait_settled("done")


def test_a_child_that_exits_after_each_job_fails_none(rig: Rig):
    daemon = start(rig, python(f"{REPLY}; break"))
    rig.amqp.publish_all(rig.queue, [{}] * 10)
    daemon.wait_settled("done", 10)


@pytest.mark.parametrize("in_flight", [1, 4])
def test_a_child_is_replaced_after_max_jobs(rig: Rig, in_flight):
    daemon = start(rig, rig.handler.config(max_jobs=3, in_flight=in_flight))

    rig.amqp.publish_all(rig.queue, [{}] * 12)

    daemon.wait_settled("done", 12)
    pids = [run.pid for run in rig.handler.started()]
    assert [pids.count(pid) for pid in set(pids)] == [3, 3, 3, 3]
    wait_for("the old children to end", lambda: not any(map(is_running, pids)))


def cleans_up(first: str, seconds: float) -> dict:
    """A child that takes so long to leave a file, once its stdin has closed."""
    clean_up = f"time.sleep({seconds}) or open(f'cleaned-{{os.getpid()}}', 'w')"
    first = f"import atexit, signal, time; {first}; atexit.register(lambda: {clean_up})"
    return python(f'open("pid", "w").write(str(os.getpid())); {REPLY}', first)


@pytest.mark.parametrize("first", [TAKES_NOTICES, IGNORES_TERM], ids=["notices", "ignores TERM"])
def test_a_child_has_time_to_clean_up_when_it_is_replaced_and_at_a_shutdown(rig: Rig, first):
    daemon = start(rig, cleans_up(first, 2) | {"max_jobs": 2})
    rig.amqp.publish_all(rig.queue, [{}] * 3)
    daemon.wait_settled("done", 3)

    assert daemon.stop() == 0

    assert len(list(rig.folder.glob("cleaned-*"))) == 2
    assert daemon.logs(KILLED) == daemon.logs("a child ended") == []


def test_jobs_do_not_wait_for_a_child_that_is_cleaning_up(rig: Rig):
    wait = "[time.sleep(0.02) for _ in iter(lambda: os.path.exists('go'), True)]"
    first = f"import atexit, time; {TAKES_NOTICES}; atexit.register(lambda: {wait})"
    daemon = start(rig, python(REPLY, first) | {"max_jobs": 1})

    rig.amqp.publish_all(rig.queue, [{}] * 2)

    daemon.wait_settled("done", 2)
    (rig.folder / "go").touch()
    assert daemon.stop() == 0
    assert daemon.logs(KILLED) == []


def start_with_drain(rig: Rig, handler: dict, drain: str) -> tuple[Daemon, int]:
    """Returns the daemon and its child's process id, once that has done a job."""
    jobs = {"work": {"queue": rig.queue, "handler": handler}}
    daemon = rig.start(rig.config(jobs=jobs, shutdown={"drain": drain}))
    rig.publish({})
    daemon.wait_settled("done")
    return daemon, int((rig.folder / "pid").read_text())


@pytest.mark.parametrize(
    ("first", "is_killed"),
    [("pass", False), (TAKES_NOTICES, True), (IGNORES_TERM, True)],
    ids=["ends on TERM", "notices", "ignores TERM"],
)
def test_a_child_that_never_exits_does_not_hold_up_a_long_drain(rig: Rig, first, is_killed):
    daemon, pid = start_with_drain(rig, cleans_up(first, 3600), "1h")

    assert daemon.stop() == 0

    assert not is_running(pid)
    assert len(daemon.logs(KILLED, job="work")) == is_killed


@pytest.mark.parametrize("ended_by", ["its deadline", "a second signal"])
def test_a_childs_clean_up_ends_with_the_drain(rig: Rig, ended_by):
    drain = "1s" if ended_by == "its deadline" else "1h"
    daemon, pid = start_with_drain(rig, cleans_up(TAKES_NOTICES, 9), drain)

    daemon.signal(signal.SIGTERM)
    if ended_by == "a second signal":
        daemon.wait_log(message="draining")
        daemon.signal(signal.SIGTERM)

    assert daemon.wait_exit() == 0
    wait_for("the child to end", lambda: not is_running(pid))
    assert list(rig.folder.glob("cleaned-*")) == []


def test_jobs_are_spread_over_children_and_answered_in_any_order(rig: Rig):
    daemon = start(rig, rig.handler.config(processes=2, in_flight=3))

    rig.amqp.publish_all(rig.queue, [{"gate": "go"}] * 4)
    pids = [run.pid for run in rig.handler.wait_started(4)]
    assert [pids.count(pid) for pid in set(pids)] == [2, 2]

    rig.publish({})
    daemon.wait_settled("done")
    rig.handler.open("go")
    daemon.wait_settled("done", 5)


def test_a_job_whose_child_is_stopped_for_another_spends_no_attempt(rig: Rig):
    daemon = start(rig, rig.handler.config(), timeout="4s")
    rig.publish({"name": "stuck", "gate": "never"})
    rig.publish({"sleep": 2})
    daemon.wait_settled("done")

    rig.publish({"name": "bystander", "gate": "go"})
    daemon.wait_settled("dead")
    rig.handler.open("go")

    daemon.wait_settled("done", 2)
    assert [run.attempt for run in rig.handler.started("bystander")] == [1, 1]


def test_output_is_logged_with_its_jobs_id_and_a_long_line_is_cut(rig: Rig):
    noise = "print('out'); print('x' * 30_000_000, file=sys.stderr); print('err', file=sys.stderr)"
    daemon = start(rig, python(f"{noise}; {REPLY}"))

    rig.publish({}, message_id="m-1")

    daemon.wait_settled("done")
    daemon.wait_log(message="out", job="work", id="m-1", stream="stdout")
    daemon.wait_log(message="err", job="work", id="m-1", stream="stderr")
    assert len(daemon.output()) < 50_000


@pytest.mark.parametrize(
    ("for_each_job", "timeout", "error"),
    [
        (REPLY.replace('"done"', '"ok"'), "1h", "malformed: unknown variant `ok`"),
        (REPLY.replace('"done"', '"done", "result": float("nan")'), "1h", "malformed"),
        (REPLY.replace('"done"', '"done", "result": "x" * 17 * 2**20'), "1h", "bounds.reply"),
        (REPLY.replace("json.dumps", "str"), "2s", "malformed"),
        (REPLY.replace('job["seq"]', "0"), "2s", "no running job has the `seq` 0"),
        (REPLY.replace("flush=True", "flush=False"), "2s", "flush"),
        (REPLY.replace("flush=True", "flush=True, end=''"), "2s", "newline"),
    ],
    ids=["outcome", "NaN", "huge", "not JSON", "seq", "unflushed", "unended"],
)
def test_a_reply_that_cannot_be_taken_gets_an_error_that_says_why(
    rig: Rig, for_each_job, timeout, error
):
    start(rig, python(for_each_job), timeout=timeout)
    rig.publish({})
    assert error in last_error(rig)


def test_a_first_reply_that_is_never_flushed_is_warned_of_long_before_the_timeout(rig: Rig):
    daemon = start(rig, python(REPLY.replace("flush=True", "flush=False")), timeout="1h")
    rig.publish({}, message_id="m-1")
    daemon.wait_log("must flush stdout", job="work", id="m-1")
