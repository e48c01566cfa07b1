"""Checkpoints, progress and the drain, from functions, Celery tasks and Dramatiq actors."""

import json
import sys

import dramatiq
import pytest
from celery.exceptions import TaskRevokedError
from celery_client import CELERY_ALONE, client
from one_child import OneChild

from rig import wait_for
from rig.waiting import PATIENCE

FRAMEWORKS = ["serve plain", "celery prefork", "dramatiq"]


@pytest.mark.parametrize(
    "kind", [*FRAMEWORKS, "serve threads", "serve coroutines", "celery gevent", "celery async"]
)
def test_a_job_goes_on_from_its_checkpoint_after_a_drain(project, kind):
    jobs = OneChild(project, kind, in_flight=4)
    daemon = jobs.start()
    id = jobs.begin("work", "exports", "rows")
    progress = wait_for("its progress", lambda: jobs.progress("work", id))
    assert progress["done"] > 0 and (progress["total"], progress["note"]) == (1_000_000, "rows")

    assert daemon.stop() == 0
    before = len(project.notes("rows"))
    if jobs.framework == "celery":
        assert client(project.rig).AsyncResult(id).state == "PENDING"
    jobs.start().wait_settled("done")

    assert project.notes("rows") == [str(row) for row in range(before + 10)]
    assert [start.attempt for start in jobs.starts()] == [1, 1]


def test_a_saved_checkpoint_outlives_a_killed_replica(project):
    jobs = OneChild(project, "serve plain", in_flight=1)
    daemon = jobs.start(locks={"lease": "6s"})
    jobs.begin("work", "exports", "rows")
    wait_for("two seconds of rows", lambda: len(project.notes("rows")) > 100)

    daemon.kill()
    jobs.start().wait_settled("done")

    assert project.notes("rows").count("0") == 1


def test_a_look_for_the_drain_keeps_the_jobs_that_wait_in_stdin(project):
    jobs = OneChild(project, "serve plain", in_flight=4)
    daemon = jobs.start()
    jobs.begin("work", "exports", "rows")
    # Each of these is larger than a pipe holds.
    for name in "abc":
        project.rig.publish(["returns", name, "x" * 100_000], type="work", message_id=name)
    daemon.wait_metric("jobs_running", 4)
    seen = len(project.notes("rows"))
    wait_for("the job to look again", lambda: len(project.notes("rows")) > seen + 5)

    assert daemon.stop() == 0

    assert sorted(start.name for start in jobs.starts()) == ["a", "b", "c", "rows"]


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_a_retry_takes_a_checkpoint_and_a_defer_does_not_drop_state_in_silence(project, kind):
    jobs = OneChild(project, kind, in_flight=1)
    daemon = jobs.start()

    jobs.send("work", "retries_with_a_checkpoint", "pages")
    daemon.wait_settled("done")
    assert project.notes("pages") == ["{'page': 2}"]
    assert [start.attempt for start in jobs.starts()] == [1, 2]

    jobs.send("work", "defers_after_a_change", "step")
    assert "checkpoint" in jobs.dead_error()
    assert len(jobs.starts("step")) == 2 and project.rig.state("step") is None


@pytest.fixture
def tried(project):
    """Gives the reply of a job whose function has this body."""

    def tried(body):
        (project.rig.folder / "one.py").write_text(
            f"from leasehold import *\ndef work(_):\n    job = current(); {body}\nserve(work)"
        )
        handler = {"kind": "process", "command": [sys.executable, "one.py"]}
        job = {"queue": project.rig.queue, "handler": handler, "write": "a"}
        config = project.rig.config(jobs={"work": job})
        arguments = "work", "null", "--json", "--state", '{"a": {"n": [1]}}', "--checkpoint", "7"
        done = project.rig.cli("try", *arguments, config=config, env=project.env, expect=None)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)["reply"]

    return tried


@pytest.mark.parametrize("saving", ["job.save_checkpoint(9)", "raise Defer(0, checkpoint=9)"])
@pytest.mark.parametrize(
    "change",
    [
        "n = job.state['a']['n']; job.save_checkpoint(8); n[0] = True",
        "del job.state['a']",
        "job.expire('a', 60)",
        "job.enqueue('work')",
        "job.then('work')",
    ],
)
def test_a_checkpoint_is_refused_while_a_change_is_not_committed(tried, change, saving):
    reply = tried(f"{change}; {saving}")

    assert reply["outcome"] == "retry" and reply.get("checkpoint") != 9
    assert "apply them at the end" in reply["error"]


def test_a_job_may_read_state_between_checkpoints_and_change_it_after_the_last(tried):
    reply = tried(
        "seen = [job.checkpoint]; job.state; job.save_checkpoint(seen); job.save_checkpoint(seen); "
        "seen.append(8); job.state['a'] = 2; return job.checkpoint"
    )
    assert (reply["result"], reply["state"]) == ([7], {"a": 2})


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("save_checkpoint(None)", "cannot be None"),
        ("save_checkpoint({1})", "must be JSON"),
        ("report_progress('5')", "`done` must be a finite number"),
        ("report_progress(1, float('nan'))", "`total` must be a finite number"),
    ],
)
def test_a_wrong_value_is_named(tried, call, said):
    assert said in tried(f"job.{call}")["error"]


def test_update_state_reaches_the_backend_and_the_progress_and_stops_a_thread(project):
    jobs = OneChild(project, "celery threads", in_flight=4)
    daemon, app = jobs.start(), client(project.rig)

    for meta, progress in [
        ({"current": 3, "total": 8, "status": "May"}, {"done": 3, "total": 8, "note": "May"}),
        ({"done": 2, "total": "many"}, {"done": 2, "note": "COPYING"}),
    ]:
        sent = app.send_task("updates", (meta,))
        shown = wait_for("its progress", lambda id=sent.id: jobs.progress("updates", id))
        assert {name: value for name, value in shown.items() if value is not None} == progress
        wait_for("the backend to have it", lambda sent=sent: sent.state == "COPYING")
        assert sent.info == meta
        jobs.cli("cancel", sent.id)
        with pytest.raises(TaskRevokedError):
            sent.get(PATIENCE)
    assert len(daemon.logs("importing the app")) == 1


def test_an_actor_that_is_notified_of_the_shutdown_can_leave_a_checkpoint(project):
    jobs = OneChild(project, "dramatiq", in_flight=4)
    remembered = {"remember": "1h"}
    daemon = jobs.start(defaults=remembered)
    jobs.cli("enqueue", "notified", '"export"')
    wait_for("it to start", jobs.starts)

    assert daemon.stop() == 0 and not daemon.logs("Traceback")
    jobs.start(defaults=remembered).wait_settled("done")

    assert project.notes("export") == ["interrupted"]


@pytest.mark.parametrize("framework", ["celery", "dramatiq"])
def test_under_the_frameworks_own_worker_a_checkpoint_lasts_for_one_run(project, framework):
    rig, call = project.rig, ("counts_by_checkpoint", "counted")
    if framework == "celery":
        command = "--quiet", "--app=stoppable_tasks", "worker", "--pool=solo", *CELERY_ALONE
    else:
        command = "stoppable_actors", "--processes=1", "--threads=1"

    with project.python("-m", framework, *command) as worker:
        try:
            wait_for("the worker", lambda: rig.amqp.consumers(rig.queue))
            for _ in range(2):
                if framework == "celery":
                    client(rig).send_task("work", call)
                else:
                    rig.publish(dramatiq.Message(rig.queue, "work", call, {}, {}).encode())
            wait_for("both to end", lambda: len(project.notes("ended")) == 2)
        finally:
            worker.terminate()

    assert project.notes("counted") == [f"{n} False None" for n in (1, 2, 3)] * 2
