"""The messages that Celery and Dramatiq send for a task, when the broker does not take them."""

import dramatiq
import pytest
from celery import chord
from celery_client import client

from rig import wait_for
from rig.waiting import PATIENCE


def start_behind_a_proxy(project, framework, app):
    """The handler reaches the broker through the proxy, and the daemon directly."""
    project.init(f"--{framework}", app)
    proxy = project.rig.proxy(project.rig.amqp.url)
    project.env["APP_BROKER"] = proxy.url
    return proxy, project.start(handlers={framework: {"processes": 1}})


def test_dramatiq_sends_a_retry_and_a_next_step_once_the_broker_is_back(project):
    rig = project.rig
    proxy, daemon = start_behind_a_proxy(project, "dramatiq", "actors")
    next_step = dramatiq.Message(rig.queue, "record", ("next",), {}, {"pipe_ignore": True})
    piped = dramatiq.Message(
        rig.queue, "record", ("first",), {}, {"pipe_target": next_step.asdict()}
    )

    proxy.refuse()
    rig.publish(piped.encode())
    rig.publish(dramatiq.Message(rig.queue, "fails_once", ("retried",), {}, {}).encode())
    wait_for("both to wait", lambda: len(daemon.logs("cannot send a message")) >= 2)
    assert daemon.settled("done") == 0
    proxy.restore()

    daemon.wait_settled("done", 2, job_name="record")
    daemon.wait_settled("done", 2, job_name="fails_once")
    assert [len(project.notes(name)) for name in ("first", "next", "retried")] == [1, 1, 2]


def test_an_actor_that_fails_with_nothing_to_retry_it_is_a_dead_letter(project):
    rig = project.rig
    project.init("--dramatiq", "actors_without_retries")
    project.start(handlers={"dramatiq": {"processes": 1}})

    rig.publish(dramatiq.Message(rig.queue, "fail", ("no stock",), {}, {}).encode())

    assert "ValueError: no stock" in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]


def test_celery_sends_a_chords_body_once_the_broker_is_back(project):
    proxy, daemon = start_behind_a_proxy(project, "celery", "tasks")
    app = client(project.rig)
    assert app.send_task("tasks.retries_twice", (0,)).get(PATIENCE) == 2

    proxy.refuse()
    header = app.signature("tasks.notes_an_outage_later")
    total = chord([header], app.signature("tasks.total"), app=app).delay()
    wait_for("the header to outlast Celery's own patience", lambda: project.notes("outage"))
    proxy.restore()

    assert total.get(PATIENCE) == 7
    assert daemon.settled("dead") == 0


@pytest.fixture(scope="module")
def refusing_queue(shared_project):
    """A queue that the app cannot declare, because it exists with other arguments."""
    shared_project.init("--celery", "tasks")
    shared_project.start(handlers={"celery": {"processes": 1}})
    queue = shared_project.rig.new_queue("refusing")
    shared_project.rig.amqp.declare(queue, "classic", max_length=1)
    shared_project.rig.cleanup.callback(delete_exchange, shared_project.rig, queue)
    return queue


def delete_exchange(rig, name):
    with rig.amqp.channel() as channel:
        channel.exchange_delete(name)


@pytest.mark.parametrize("successor", ["retry", "chain", "link", "error link", "chord"])
def test_a_celery_task_whose_successor_is_refused_is_a_dead_letter(
    shared_project, refusing_queue, successor
):
    rig = shared_project.rig
    app = client(rig)
    first = app.signature("tasks.add", (1, 2))
    refused = app.signature("tasks.total", queue=refusing_queue)
    match successor:
        case "retry":
            app.send_task("tasks.retries_on", (refusing_queue,))
        case "chain":
            (first | refused).delay()
        case "link":
            first.apply_async(link=refused)
        case "error link":
            app.send_task("tasks.fail", ("no stock",), link_error=refused)
        case "chord":
            chord([first], refused, app=app).delay()

    [letter] = rig.amqp.take(rig.dead_queue)
    assert "PRECONDITION_FAILED" in letter.headers["leasehold-error"]
