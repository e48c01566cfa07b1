"""Each ending that the daemon decides reaches the result backend, the chord and the error links."""

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskError, TaskRevokedError, WorkerLostError
from celery_client import client

from rig import wait_for
from rig.waiting import PATIENCE

ONCE = {"retry": {"attempts": 1}}
JOBS = {
    "dies": ONCE,
    "hangs": ONCE | {"timeout": "300ms"},
    "now": {"expires": "2001-01-01T00:00:00Z"},
    "add": {"write": ["${payload[1].missing}"]},
    "total": {"id": "${headers.task}", "remember": "1h"},
}


@pytest.fixture(scope="module")
def app(shared_project):
    shared_project.init("--celery", "waiting")
    shared_project.start(jobs=JOBS)
    app = client(shared_project.rig)
    # A later `total` is a duplicate of this one.
    app.send_task("tasks.total", ([],)).get(PATIENCE)
    return app


@pytest.mark.parametrize(
    ("name", "error", "says"),
    [
        ("dies", WorkerLostError, "SIGKILL"),
        ("tasks.hangs", WorkerLostError, "timed out after 300ms"),
        ("tasks.now", TaskRevokedError, "expired"),
        ("tasks.add", TaskError, "missing"),
        ("tasks.total", TaskRevokedError, "duplicate"),
        ("waits", TaskRevokedError, "cancelled"),
    ],
)
def test_an_ending_reaches_all_that_waits_for_the_task(shared_project, app, name, error, says):
    task = app.signature(name).on_error(app.signature("tasks.on_error"))
    header = [task, app.signature("tasks.shown")]
    sent = task.freeze()
    if says == "cancelled":
        shared_project.rig.cli("cancel", sent.id, config=shared_project.config)
        # A second question is answered only after the replica has taken in the cancel.
        shared_project.rig.cli("job", sent.id, config=shared_project.config)

    whole = chord(header, app.signature("tasks.shown")).delay()

    with pytest.raises(error, match=says):
        sent.get(PATIENCE)
    assert isinstance(app.AsyncResult(whole.id).get(PATIENCE, propagate=False), ChordError)
    wait_for("the error link", lambda: any(sent.id in it for it in shared_project.notes("errors")))


def test_a_job_is_held_while_the_result_backend_is_down(project):
    backend = project.rig.proxy(project.rig.redis_url)
    project.env["APP_REDIS"] = backend.url
    project.init("--celery", "waiting")
    daemon = project.start(redis={"url": project.rig.redis_url}, jobs={"dies": ONCE})
    backend.refuse()

    sent = client(project.rig).send_task("dies")
    daemon.wait_log("held until the monitor can report")
    assert daemon.settled("dead") == 0
    backend.restore()

    with pytest.raises(WorkerLostError):
        sent.get(PATIENCE)
    daemon.wait_settled("dead")
