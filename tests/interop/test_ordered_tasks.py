"""Celery's and Dramatiq's own retries keep a task's place in an ordered queue."""

import dramatiq
import pytest
from celery_client import client

from rig import wait_for

APPS = {"celery": "ordered_tasks", "dramatiq": "ordered_actors"}


@pytest.mark.parametrize("framework", APPS)
def test_later_tasks_on_a_key_wait_for_a_retry_and_for_the_last_try(project, framework):
    rig = project.rig
    project.init(f"--{framework}", APPS[framework])
    daemon = project.start(
        redis={"url": rig.redis_url},
        queues={rig.queue: {"ordered": True, "after_dead": "continue"}},
        handlers={framework: {"processes": 1}},
        jobs={"step": {"write": "account"}},
    )

    for call in [("flaky", 2), ("doomed", 3), ("last", 0)]:
        if framework == "celery":
            client(rig).send_task("ordered_tasks.step", call)
        else:
            rig.publish(dramatiq.Message(rig.queue, "step", call, {}, {}).encode())

    wait_for("every try", lambda: len(project.notes("tries")) >= 7)
    tries = [f"{name} {retries}" for name in ("flaky", "doomed") for retries in range(3)]
    assert project.notes("tries") == [*tries, "last 0"]
    daemon.wait_settled("dead")
