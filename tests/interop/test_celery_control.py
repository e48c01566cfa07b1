"""Celery's remote control, Flower, and `leasehold cancel` with a task's id."""

import json
import os
import signal
import urllib.request
from contextlib import suppress

import pytest
from celery.exceptions import TaskRevokedError
from celery_client import controlling_client

from rig import free_port, wait_for
from rig.waiting import PATIENCE

LOCKED = {"deposits": {"write": ["account:${payload[0][0]}"]}}


def start_task(project, app, name, task="waits"):
    sent = app.send_task(task, (name,))
    wait_for("the task to start", lambda: name in project.notes("started"))
    return sent


def revoke(app, task_id, replicas=1):
    assert (
        len(app.control.revoke(task_id, reply=True, limit=replicas, timeout=PATIENCE)) == replicas
    )


def test_flower_lists_the_replicas_and_their_tasks_and_revokes_one(project):
    app, port = controlling_client(project), free_port()
    project.init("--celery", "waiting", "--", "--concurrency=1")
    replicas = project.start(), project.start()
    project.env["FLOWER_UNAUTHENTICATED_API"] = "true"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def flower(path, body=None):
        url = f"http://127.0.0.1:{port}/api/{path}"
        with suppress(OSError), opener.open(url, body, PATIENCE) as answer:
            return json.load(answer)
        return {}

    def has_seen_a_task():
        # Flower turns the events on by remote control, a moment after it has started.
        app.send_task("tasks.add", (1, 2)).get(PATIENCE)
        return len({task["worker"] for task in flower("tasks").values()}) == 2

    with project.celery("--app=waiting", "flower", "--address=127.0.0.1", f"--port={port}"):
        wait_for("Flower to see a task of each replica", has_seen_a_task)
        sent = start_task(project, app, "for ever")
        wait_for("it to be seen", lambda: flower(f"task/info/{sent.id}").get("state") == "STARTED")

        workers = flower("workers?status=1")
        name = flower(f"task/info/{sent.id}")["worker"]
        inspected = f"workers?refresh=1&workername={name}"
        [active] = wait_for("its replica", lambda: flower(inspected).get(name, {}).get("active"))
        assert {name.partition("@")[0] for name in workers} == {
            f"celery-{replica.process.pid}" for replica in replicas
        }
        assert (active["id"], active["name"], active["args"]) == (sent.id, "waits", "('for ever',)")

        flower(f"task/revoke/{sent.id}?terminate=true", b"")
        wait_for("its end", lambda: flower(f"task/info/{sent.id}")["state"] == "REVOKED")

    with pytest.raises(TaskRevokedError, match="terminated"):
        sent.get(PATIENCE)
    wait_for("the cancel", lambda: sum(each.settled("cancelled") for each in replicas) == 1)
    assert project.notes("started") == ["for ever"]


def test_a_revoke_outlasts_every_replica_that_heard_it(project):
    app = controlling_client(project)
    project.init("--celery", "waiting")
    first = project.start()
    ids = [f"task-{n}" for n in range(2500)]
    revoke(app, ids)
    cancels = f"{{{project.rig.namespace}}}:cancelled"
    wait_for("Redis to have them", lambda: project.rig.redis.zcard(cancels) == len(ids))
    assert first.stop() == 0

    for id in (ids[0], ids[-1], "spared"):
        app.send_task("tasks.record", (id,), {"to": "ran"}, task_id=id)
    second = project.start()

    second.wait_settled("cancelled", 2)
    second.wait_settled("done")
    assert project.notes("ran") == ["spared"]


def test_without_redis_a_new_replica_learns_the_revokes_of_the_others(project):
    app = controlling_client(project, result_backend="rpc://", worker_disable_rate_limits=True)
    assert "redis" not in project.init("--celery", "waiting")
    first = project.start()
    revoke(app, "revoked")
    second = project.start()
    assert first.stop() == 0

    app.send_task("tasks.record", ("revoked",), {"to": "ran"}, task_id="revoked")

    second.wait_settled("cancelled")
    assert project.notes("ran") == []


class TestWithOneReplica:
    @pytest.fixture(scope="class")
    def replica(self, new_project):
        project = new_project()
        app = controlling_client(project)
        project.init("--celery", "waiting")
        return project, app, project.start(jobs=LOCKED)

    def test_a_revoke_lets_a_running_task_commit(self, replica):
        project, app, _ = replica
        sent = start_task(project, app, "spared", "deposits")
        revoke(app, sent.id)
        cancels = f"{{{project.rig.namespace}}}:cancelled"
        wait_for(
            "Redis to have it", lambda: project.rig.redis.zscore(cancels, f"*revoked {sent.id}")
        )

        (project.rig.folder / "spared").touch()

        wait_for("the commit", lambda: project.rig.state("account:spared") == 1)

    @pytest.mark.parametrize("job", [(), ("deposits",)], ids=["alone", "after its job"])
    def test_job_and_cancel_take_the_id_of_a_running_task(self, replica, job):
        project, app, _ = replica
        name, cli = f"cancelled-{len(job)}", project.rig.cli
        sent = start_task(project, app, name, "deposits")

        assert cli("job", *job, sent.id, config=project.config).stdout.startswith("running")
        assert "is being stopped" in cli("cancel", *job, sent.id, config=project.config).stderr

        with pytest.raises(TaskRevokedError, match="cancelled"):
            sent.get(PATIENCE)
        assert project.rig.state(f"account:{name}") is None

    def test_redis_refuses_the_commit_of_a_task_before_its_replica_hears_of_the_cancel(
        self, replica
    ):
        project, app, daemon = replica
        sent, before = start_task(project, app, "late", "deposits"), daemon.settled("cancelled")
        # With no new version of the controls, the replica never reads this cancel.
        cancels = f"{{{project.rig.namespace}}}:cancelled"
        project.rig.redis.zadd(cancels, {f"* {sent.id}": 2**45})

        (project.rig.folder / "late").touch()

        daemon.wait_settled("cancelled", before + 1)
        assert project.rig.state("account:late") is None

    def test_cancel_tells_a_delayed_task_from_a_wrong_id(self, replica):
        project, app, _ = replica
        rig, sent = project.rig, app.send_task("tasks.now", countdown=3600, retries=2)
        wait_for("it to be delayed", lambda: rig.amqp.delayed(rig.queue))

        assert "was delayed" in rig.cli("cancel", sent.id, config=project.config).stderr
        assert "may be wrong" in rig.cli("cancel", "no-such-id", config=project.config).stderr
        found = rig.cli("job", sent.id, config=project.config).stdout.splitlines()
        assert [line.split()[0] for line in found] == ["delayed", "cancelled"]
        assert "may run again" in rig.cli("cancel", sent.id, "--undo", config=project.config).stderr
        assert "give the id" in rig.cli("cancel", "now", config=project.config, expect=2).stderr


def test_revoked_stamps_outlast_the_monitor_and_reach_a_new_child(project):
    app = controlling_client(project, worker_max_tasks_per_child=1)
    project.init("--celery", "waiting", "--", "--concurrency=1")
    daemon = project.start()

    def revoke_stamp(stamp):
        return app.control.revoke_by_stamped_headers({"run": stamp}, reply=True, limit=1)

    wait_for("the first revoke", lambda: revoke_stamp("first"))
    [stats] = app.control.inspect(limit=1, timeout=PATIENCE).stats().values()
    os.kill(stats["pid"], signal.SIGKILL)
    daemon.wait_log("the monitor ended")
    wait_for("the second revoke", lambda: revoke_stamp("second"))

    assert app.send_task("tasks.add", (1, 2)).get(PATIENCE) == 3
    for stamp in ("second", "first"):
        with pytest.raises(TaskRevokedError):
            app.signature("tasks.add", (1, 2)).stamp(run=stamp).delay().get(PATIENCE)


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_monitor_that_has_never_reached_the_broker_ends_without_being_killed(project, pool):
    broker = project.rig.proxy(project.rig.amqp.url)
    project.env["APP_BROKER"] = broker.url
    project.init("--celery", "waiting", "--", f"--pool={pool}")
    broker.refuse()
    daemon = project.start(ready=False, amqp={"url": project.rig.amqp.url})
    daemon.wait_log("Cannot connect")

    assert daemon.stop() == 0

    assert daemon.logs("has not exited in time") == []


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_commands_and_events_go_on_after_the_monitor_has_lost_the_broker(project, pool):
    app, broker = controlling_client(project), project.rig.proxy(project.rig.amqp.url)
    project.env["APP_BROKER"] = broker.url
    project.init("--celery", "waiting", "--", f"--pool={pool}", "--task-events")
    daemon = project.start(amqp={"url": project.rig.amqp.url})

    broker.cut()

    wait_for("an answer to a ping", lambda: app.control.ping(limit=1))
    kinds = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, {"*": lambda event: kinds.append(event["type"])})

        def has_seen_a_task_succeed():
            with suppress(TimeoutError):
                receiver.capture(limit=3, timeout=1, wakeup=False)
            return "task-succeeded" in kinds

        receiver.on_consume_ready = lambda *_, **__: app.send_task("tasks.add", (1, 2))
        wait_for("the events of a task", has_seen_a_task_succeed)
    assert not daemon.logs("starting another")
