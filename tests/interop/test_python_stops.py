"""One job of a Python process is stopped, and the others in that process go on."""

import os

import pytest
from celery.exceptions import TaskRevokedError
from celery_client import controlling_client
from one_child import OneChild, Start

from rig import wait_for
from rig.waiting import PATIENCE

NEIGHBOURS = [f"neighbour-{n}" for n in range(200)]


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize(
    "kind",
    [
        *("serve coroutines", "serve threads", "serve coroutines in threads", "dramatiq"),
        *("celery threads", "celery gevent", "celery eventlet", "celery async"),
    ],
)
def test_200_jobs_go_on_while_others_beside_them_time_out_and_are_cancelled(project, kind):
    jobs = OneChild(project, kind)
    daemon = jobs.start()
    jobs.begin("work", "waits", *NEIGHBOURS)
    pid = jobs.starts()[0].pid

    jobs.send("brief", "obeys", "late")
    jobs.cli("cancel", "work", jobs.begin("work", "obeys", "unwanted"))
    daemon.wait_settled("dead")
    daemon.wait_settled("cancelled")
    assert sorted(project.notes("ended")) == ["late timeout", "unwanted cancel"]
    assert "in obeys" in jobs.dead_error()

    hung = jobs.begin("work", "hangs", "hung")
    jobs.send("brief", "hangs", "hung-late")
    jobs.send("work", "returns", "hung")
    jobs.cli("cancel", "work", hung)
    wait_for("both to be given up", lambda: len(daemon.logs("the job has not stopped")) == 2)
    jobs.begin("work", "returns", "newcomer")
    assert jobs.starts("newcomer")[0].pid != pid
    # The second job on the key must wait for as long as the first one's code runs.
    assert jobs.starts("hung") == [Start("hung", 1, pid)] and is_alive(pid)

    jobs.go()
    daemon.wait_settled("cancelled", 2)
    daemon.wait_settled("dead", 2)
    wait_for("the key's next job", lambda: len(jobs.starts("hung")) == 2)
    assert not is_alive(pid)
    assert sorted(jobs.starts(*NEIGHBOURS)) == sorted(Start(name, 1, pid) for name in NEIGHBOURS)
    assert {f"{name} None" for name in NEIGHBOURS} <= set(project.notes("ended"))
    wait_for("all to be done", lambda: daemon.settled("done") == len(jobs.starts()) - 4)
    assert daemon.settled("retried") == 0


@pytest.mark.parametrize("kind", ["serve coroutines", "serve threads"])
def test_a_function_that_returns_early_at_its_timeout_is_not_done(project, kind):
    jobs = OneChild(project, kind)
    jobs.start()

    jobs.send("brief", "returns_when_stopped", "half done")

    assert "timed out after 3s" in jobs.dead_error()


def test_a_cancelled_coroutine_keeps_its_keys_while_its_thread_runs(project):
    jobs = OneChild(project, "serve coroutines")
    daemon = jobs.start()

    jobs.cli("cancel", "work", jobs.begin("work", "leaves_a_thread", "key"))

    daemon.wait_settled("cancelled")
    assert not is_alive(jobs.starts()[0].pid)


def test_the_jobs_on_a_blocked_loop_run_again_at_no_attempt(project):
    jobs = OneChild(project, "serve coroutines")
    daemon = jobs.start()
    jobs.begin("work", "waits", "neighbour")

    jobs.begin("brief", "blocks_the_loop", "blocker")
    jobs.go()

    daemon.wait_settled("done")
    assert [start.attempt for start in jobs.starts("neighbour")] == [1, 1]


def test_a_job_that_is_stopped_while_it_waits_for_a_thread_never_runs(project):
    jobs = OneChild(project, "serve mixed")
    daemon = jobs.start()
    jobs.begin("work", "waits", "first")
    [waiting] = jobs.send("work", "returns", "second")
    daemon.wait_metric("jobs_running", 2)

    jobs.cli("cancel", "work", waiting)
    daemon.wait_settled("cancelled")
    jobs.go()
    jobs.begin("work", "returns", "third")

    assert [start.name for start in jobs.starts()] == ["first", "third"]
    assert len({start.pid for start in jobs.starts()}) == 1


def test_jobs_that_wait_behind_a_hung_thread_move_to_a_new_child(project):
    jobs = OneChild(project, "serve mixed")
    daemon = jobs.start()
    hung = jobs.begin("work", "hangs", "hung")
    jobs.send("work", "returns", "behind")
    daemon.wait_metric("jobs_running", 2)

    jobs.cli("cancel", "work", hung)

    daemon.wait_settled("done")
    assert [start.attempt for start in jobs.starts("behind")] == [1]


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGUSR1"])
def test_a_terminated_task_that_runs_to_its_end_sends_no_next_step(project, signal):
    app = controlling_client(project)
    jobs = OneChild(project, "celery threads", 4)
    daemon = jobs.start(handlers={"celery": {"monitor": "separate"}})
    jobs.begin("work", "waits", "neighbour")
    next_step = app.signature("work", ("returns", "next"), immutable=True)
    sent = app.send_task("work", ("returns_when_stopped", "first"), link=next_step)
    wait_for("it to start", lambda: jobs.starts("first"))

    sent.revoke(terminate=True, signal=signal)

    daemon.wait_settled("cancelled")
    with pytest.raises(TaskRevokedError):
        sent.get(PATIENCE)
    jobs.begin("work", "returns", "last")
    assert [start.name for start in jobs.starts()] == ["neighbour", "first", "last"]
    assert len({start.pid for start in jobs.starts()}) == 1


@pytest.mark.parametrize("kind", ["celery threads", "celery gevent", "celery eventlet"])
def test_remote_control_goes_on_when_a_task_is_stuck_in_the_process_that_is_the_monitor(
    project, kind
):
    app = controlling_client(project)
    jobs = OneChild(project, kind, 4)
    daemon = jobs.start()
    jobs.begin("work", "waits", "neighbour")
    hung = app.send_task("work", ("hangs", "hung"))
    wait_for("it to start", lambda: jobs.starts("hung"))

    jobs.cli("cancel", "work", hung.id)
    daemon.wait_log("the job has not stopped")
    newcomer = jobs.begin("work", "obeys", "newcomer")

    assert app.control.ping(limit=1, timeout=PATIENCE)
    jobs.go()
    with pytest.raises(TaskRevokedError):
        hung.get(PATIENCE)
    assert not is_alive(jobs.starts("hung")[0].pid)
    daemon.wait_settled("cancelled")
    [active] = app.control.inspect(limit=1, timeout=PATIENCE).active().values()
    assert [task["id"] for task in active] == [newcomer.partition(":")[0]]
    assert [start.name for start in jobs.starts()] == ["neighbour", "hung", "newcomer"]


@pytest.mark.parametrize("hook", ["worker_ready", "bootstep"])
def test_no_task_runs_in_a_process_that_the_apps_hooks_have_not_set_up(project, hook):
    project.env["APP_HOOK"] = hook
    jobs = OneChild(project, "celery threads", 4)
    daemon = jobs.start()
    jobs.begin("work", "waits", "neighbour")
    jobs.cli("cancel", "work", jobs.begin("work", "hangs", "hung"))
    daemon.wait_metric("handler_up", 0, job_name="work")

    jobs.go()
    jobs.begin("work", "returns", "newcomer")

    pids = [jobs.starts(name)[0].pid for name in ("hung", "newcomer")]
    assert list(map(int, project.notes("set-up"))) == pids


def test_terminate_cancels_an_async_task(project):
    app = controlling_client(project)
    jobs = OneChild(project, "celery async", 4)
    daemon = jobs.start()
    sent = app.send_task("work", ("obeys", "first"))
    wait_for("it to start", jobs.starts)

    sent.revoke(terminate=True)

    daemon.wait_settled("cancelled")
    assert project.notes("ended") == ["first cancel"] and is_alive(jobs.starts()[0].pid)


def test_a_cancelled_actor_that_runs_to_its_end_sends_no_next_step(project):
    jobs = OneChild(project, "dramatiq", 2)
    daemon = jobs.start()
    message = {"queue_name": project.rig.queue, "kwargs": {}, "message_timestamp": 0}
    target = message | {"actor_name": "record", "args": [], "options": {}, "message_id": "next"}
    first = {"actor_name": "work", "args": ["returns_when_stopped", "first"], "message_id": "first"}
    project.rig.publish(message | first | {"options": {"pipe_target": target}})
    wait_for("it to start", jobs.starts)

    jobs.cli("cancel", "first")

    daemon.wait_settled("cancelled")
    jobs.begin("work", "returns", "last")
    assert daemon.stop() == 0 and project.notes("first") == ["process", "ack"]
    assert project.notes("next") == []
