"""Celery's and Dramatiq's own retries, in a job with a database."""

import dramatiq
import pytest
from celery_client import client

from rig.waiting import PATIENCE


def start(project, database, framework, app, id):
    project.env["APP_DATABASE"] = database.url
    project.init(f"--{framework}", app)
    return project.start(
        redis={"url": project.rig.redis_url},
        databases={"main": {"url": database.url}},
        handlers={framework: {"processes": 1}},
        jobs={"book": {"database": "main", "id": id, "remember": "1h"}},
    )


@pytest.mark.parametrize("framework", ["celery", "dramatiq"])
def test_each_try_runs_once_and_only_the_last_can_be_a_dead_letter(project, database, framework):
    rig = project.rig
    if framework == "celery":
        daemon = start(project, database, framework, "ledger_tasks", "${headers.id}")
    else:
        daemon = start(project, database, framework, "ledger_actors", "${payload.message_id}")

    def send(failures):
        if framework == "celery":
            client(rig).send_task("ledger_tasks.book", (failures,))
        else:
            rig.publish(dramatiq.Message(rig.queue, "book", (failures,), {}, {}).encode())

    send(2)
    daemon.wait_settled("done", job_name="book")
    assert daemon.settled("retried") == 0
    send(3)
    daemon.wait_settled("dead")
    assert project.notes("tries") == ["0", "1", "2"] * 2

    rig.cli("dead", "replay", rig.queue, config=project.config)
    daemon.wait_settled("dead", 2)
    assert project.notes("tries") == ["0", "1", "2"] * 3


def test_a_retry_with_other_arguments_is_sent_once(project, database):
    daemon = start(project, database, "celery", "ledger_tasks", "${headers.id}")

    assert client(project.rig).send_task("ledger_tasks.book", (1, [0])).get(PATIENCE) == "booked"

    assert daemon.settled("retried") == 0
    [letter] = project.rig.amqp.take(project.rig.dead_queue)
    assert "retried as another call" in letter.headers["leasehold-error"]
    assert project.notes("tries") == ["0", "1"]
