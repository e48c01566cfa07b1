"""Celery's pools of threads and greenlets, each as one process."""

import pytest
from celery import group
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from celery_client import client, client_with_settings, controlling_client

from rig import wait_for
from rig.waiting import PATIENCE


@pytest.mark.parametrize("pool", ["threads", "gevent", "eventlet"])
def test_200_tasks_run_at_once_in_one_process_and_each_knows_its_own_job(project, pool):
    project.env["APP_AT_ONCE"] = "200"
    app = client_with_settings(project, worker_pool=pool, worker_concurrency=200)
    project.init("--celery", "waiting")
    daemon = project.start()

    sent = group(app.signature("meets") for _ in range(200)).delay()

    pids, request_ids, job_ids = zip(*sent.get(PATIENCE), strict=True)
    assert len(set(pids)) == 1
    assert list(request_ids) == list(job_ids) == [each.id for each in sent]
    assert daemon.stop() == 0 and not daemon.logs("starting another")


def test_async_tasks_share_one_loop_and_each_has_its_own_request(project):
    project.init("--celery", "waiting", "--", "--pool=threads", "--concurrency=20")
    project.start()
    app = client(project.rig)

    sent = group(app.signature("meets_on_a_loop", (20,)) for _ in range(20)).delay()

    assert sent.get(PATIENCE) == [[each.id, each.id] for each in sent]


def test_threads_that_retry_one_task_at_once_keep_the_order_of_each_key(project):
    project.init("--celery", "waiting", "--", "--pool=threads", "--concurrency=8")
    rig, keys = project.rig, [f"key-{n}" for n in range(8)]
    job = {"write": ["${payload[0][0]}"]}
    daemon = project.start(queues={rig.queue: {"ordered": True}}, jobs={"retries_in_order": job})
    app = client(rig)

    for number in range(9):
        for key in keys:
            app.send_task("retries_in_order", (key, number))

    daemon.wait_settled("done", 72)
    assert [project.notes(key) for key in keys] == [list("012345678")] * 8


def test_a_greenlet_is_terminated_or_timed_out_while_its_neighbour_goes_on(project):
    app = controlling_client(project)
    project.init("--celery", "waiting", "--", "--pool=gevent", "--concurrency=5")
    daemon = project.start()
    neighbour, revoked = app.send_task("waits", ("neighbour",)), app.send_task("waits", ("never",))
    wait_for("both to start", lambda: len(project.notes("started")) == 2)

    revoked.revoke(terminate=True)
    with pytest.raises(TimeLimitExceeded):
        app.send_task("waits", ("late",), time_limit=0.2).get(PATIENCE)
    daemon.wait_settled("cancelled")
    with pytest.raises(TaskRevokedError):
        revoked.get(PATIENCE)

    (project.rig.folder / "neighbour").touch()
    assert neighbour.get(PATIENCE) == "neighbour"
    assert sorted(project.notes("started")) == ["late", "neighbour", "never"]


@pytest.mark.parametrize("pool", ["threads", "gevent", "eventlet"])
def test_a_new_process_runs_the_jobs_that_have_waited_for_it(project, pool):
    project.init("--celery", "waiting", "--", f"--pool={pool}", "--concurrency=5")
    project.start(jobs={"dies": {"retry": {"attempts": 1}}})
    app = client(project.rig)
    neighbour = app.send_task("waits", ("neighbour",))
    wait_for("it to start", lambda: project.notes("started"))

    with pytest.raises(WorkerLostError):
        app.send_task("dies").get(PATIENCE)

    (project.rig.folder / "neighbour").touch()
    assert neighbour.get(PATIENCE) == "neighbour"
    assert len(project.notes("started")) > 1


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_several_processes_can_each_have_a_pool(project, pool):
    app = controlling_client(project)
    project.init("--celery", "waiting", "--", f"--pool={pool}", "--concurrency=3")
    daemon = project.start(handlers={"celery": {"processes": 2, "monitor": "separate"}})

    sent = group(app.signature("waits", ("go",)) for _ in range(6)).delay()
    wait_for("all to start", lambda: len(project.notes("started")) == 6)

    [active] = app.control.inspect(limit=1, timeout=PATIENCE).active().values()
    assert len(active) == 6 and len({task["worker_pid"] for task in active}) == 2
    (project.rig.folder / "go").touch()
    assert sent.get(PATIENCE) == ["go"] * 6
    assert daemon.stop() == 0 and not daemon.logs("Traceback")
    project.rig.cli("try", "add", "[1, 2]", config=project.config, env=project.env)
