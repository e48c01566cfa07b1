"""Celery apps of several kinds, each moved over with `init --celery`."""

import decimal
import json
import re
import sys
import time
import tomllib
import uuid

import pytest
from celery import group
from celery_client import CELERY_ALONE, client, client_with_settings

from rig import ROOT, free_port, wait_for
from rig.waiting import PATIENCE


def test_init_reads_the_apps_queues_tasks_and_limits(project):
    config, queue = project.init("--celery", "tasks:app"), project.rig.queue

    assert set(config["queues"]) == {queue, f"{queue}-mail"}
    assert config["handlers"]["celery"]["processes"] == 2
    assert config["jobs"]["add"] == {"queue": queue, "type": "tasks.add"}
    assert config["jobs"]["mail"]["queue"] == f"{queue}-mail"
    assert config["jobs"]["report"]["limit"] == {"rate": "30/m"}
    assert config["jobs"]["report"]["timeout"] == "3630s"
    assert config["shutdown"]["drain"] == "3630s"


def test_init_follows_a_routing_key_to_its_queue(project):
    jobs, mail = project.init("--celery", "routed")["jobs"], f"{project.rig.queue}-mail"
    assert jobs["by_route"]["queue"] == jobs["by_option"]["queue"] == mail


def test_init_cuts_a_time_limit_to_the_longest_timeout(project):
    project.init("--celery", "routed")
    project.rig.cli("check", config=project.file)


def test_init_writes_the_same_config_as_yaml(project):
    project.env["APP_QUEUE"] = 'a "queue": #1 é'
    project.init("--celery", "tasks")
    rig, as_yaml = project.rig, project.file.with_suffix(".yaml")
    rig.cli("init", "--celery=tasks", "--python", sys.executable, config=as_yaml, env=project.env)

    printed = [rig.cli("check", "--print", config=file).stdout for file in (project.file, as_yaml)]
    assert printed[0] == printed[1] and project.env["APP_QUEUE"] in json.loads(printed[0])["queues"]


@pytest.mark.parametrize(
    ("app", "env", "said"),
    [
        ("no_such_app", {}, "No module named 'no_such_app'"),
        ("tasks", {"APP_BROKER": "memory://"}, "leasehold needs RabbitMQ"),
        ("tasks", {"PYTHONPATH": ""}, "pip install"),
    ],
)
def test_init_says_why_it_cannot_read_an_app_and_writes_nothing(project, app, env, said):
    arguments = "init", "--celery", app, "--python", sys.executable
    done = project.rig.cli(*arguments, config=project.file, env=project.env | env, expect=2)
    assert said in done.stderr and not project.file.exists()


def test_try_runs_a_task_with_no_server(project):
    nowhere = f"127.0.0.1:{free_port()}"
    project.env |= {"APP_BROKER": f"amqp://{nowhere}", "APP_REDIS": "cache+memory://"}
    project.init("--celery", "tasks")
    message = {
        "payload": [["tea"], {"to": "tried"}, {}],
        "headers": {"task": "tasks.record", "id": "1"},
    }
    (project.rig.folder / "message.json").write_text(json.dumps(message))

    arguments = "try", "record", "--message", "message.json"
    project.rig.cli(*arguments, config=project.file, env=project.env)

    assert project.notes("tried") == ["tea"]


def test_init_carries_over_the_limits_of_a_process_and_its_prefetch(project):
    limits = {"worker_max_memory_per_child": 200_000, "worker_max_tasks_per_child": 50}
    client_with_settings(project, worker_prefetch_multiplier=1, **limits)
    config = project.init("--celery", "tasks", "--", "--concurrency=3", "-Q", project.rig.queue)

    handler = config["handlers"]["celery"]
    assert (handler["processes"], handler["max_jobs"], handler["max_memory"]) == (
        3,
        50,
        "200000KiB",
    )
    assert {name: queue["prefetch"] for name, queue in config["queues"].items()} == {
        project.rig.queue: 3
    }
    project.rig.cli("check", config=project.file)


def test_init_carries_over_the_tls_files_of_redis_and_names_its_other_options(project):
    project.env["APP_REDIS"] = "rediss://127.0.0.1:1/0?ssl_ca_certs=%2Fca.pem&ssl_cert_reqs=none"
    arguments = "init", "--celery", "tasks", "--python", sys.executable
    said = project.rig.cli(*arguments, config=project.file, env=project.env).stderr

    assert tomllib.loads(project.file.read_text())["redis"]["tls"] == {"ca_file": "/ca.pem"}
    assert "ssl_cert_reqs of Redis is not carried over" in said


def test_init_names_an_option_of_celerys_worker_that_it_cannot_carry_over(project):
    arguments = "init", "--celery", "tasks", "--", "--beat"
    said = project.rig.cli(*arguments, config=project.file, env=project.env, expect=2).stderr
    assert "--beat" in said and not project.file.exists()


def test_messages_are_confirmed_in_a_django_project_that_has_transport_options(project):
    project.init("--celery", "mysite")
    project.start(handlers={"celery": {"processes": 1}})
    options = client(project.rig).send_task("stock.tasks.transport_options").get(PATIENCE)
    assert options == {"confirm_publish": True, "max_retries": 5}


def test_the_rpc_backend_gets_celerys_answers_and_none_of_ours(project):
    app = client_with_settings(project, result_backend="rpc://", worker_disable_rate_limits=True)
    assert "redis" not in project.init("--celery", "tasks")
    daemon = project.start()

    results = [app.send_task("tasks.add", (n, 1)) for n in range(10)]
    failed = app.send_task("tasks.fail", ("no stock",))
    daemon.wait_settled("done", 10)
    daemon.wait_settled("dead")

    assert project.rig.amqp.depth(app.thread_oid) == 11
    assert [result.get(PATIENCE) for result in results] == list(range(1, 11))
    with pytest.raises(ValueError, match="no stock"):
        failed.get(PATIENCE)


@pytest.mark.parametrize(
    "values",
    [{"task_serializer": "pickle", "accept_content": ["pickle", "json"]}, {"task_protocol": 1}],
    ids=["pickle", "protocol 1"],
)
def test_other_formats_run_where_the_app_uses_them(project, values):
    app = client_with_settings(project, **values)
    project.init("--celery", "tasks")
    project.start()

    assert app.send_task("tasks.add", (1, 2)).get(PATIENCE) == 3
    assert app.send_task("tasks.retries_twice").get(PATIENCE) == 2


def test_with_quorum_queues_a_countdown_is_not_lost(project):
    # Celery's delay queues are left in the broker, as all tests that run at once share them.
    kinds = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}
    app = client_with_settings(
        project, broker_native_delayed_delivery_queue_type="classic", **kinds
    )
    project.init("--celery", "tasks")
    project.start(handlers={"celery": {"processes": 1}})
    start = time.time()

    assert app.send_task("tasks.now", countdown=2).get(PATIENCE) >= start + 1
    assert app.send_task("tasks.retries_twice", (1,), countdown=1).get(PATIENCE) == 2


def test_leasehold_and_celerys_worker_share_a_queue(project):
    project.init("--celery", "tasks")
    daemon, rig = project.start(), project.rig
    app = client(rig)
    ours = rig.amqp.consumers(rig.queue)

    with project.celery("--quiet", "--app=tasks", "worker", "--pool=solo", *CELERY_ALONE):
        wait_for("both to consume", lambda: rig.amqp.consumers(rig.queue) > ours)
        step = app.signature("tasks.add", (1,))
        chains = [(app.signature("tasks.add", (n, 0)) | step | step).delay() for n in range(40)]
        retried = [app.send_task("tasks.retries_twice", countdown=0.2) for _ in range(10)]

        assert [result.get(PATIENCE) for result in chains] == list(range(2, 42))
        assert [result.get(PATIENCE) for result in retried] == [2] * 10
    assert 0 < daemon.settled("done", job_name="add") < 120


def test_a_django_project_moves_over_by_the_manual(project):
    manual = (ROOT / "docs/celery.md").read_text()
    project.env["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
    assert project.python("-m", "django", "migrate", "--run-syncdb", "-v0").wait() == 0
    del project.env["DJANGO_SETTINGS_MODULE"]

    project.init(*re.search(r"^leasehold init (--celery \S+)", manual, re.MULTILINE)[1].split())
    lock = re.search(r"^\[jobs\.charge\]\n.*?^(write = .*?)$", manual, re.DOTALL | re.MULTILINE)
    project.start(jobs={"charge": tomllib.loads(lock[1])})

    app, account = client(project.rig), uuid.uuid4()

    def task(name, *args, **kwargs):
        return app.signature(f"stock.tasks.{name}", args, kwargs)

    task("open_account", account).delay().get(PATIENCE)
    amount = decimal.Decimal("0.10")
    by_position = [task("charge", account, amount) for _ in range(30)]
    by_name = [task("charge", account=account, amount=amount) for _ in range(30)]
    group(each for pair in zip(by_position, by_name, strict=True) for each in pair)().get(PATIENCE)
    assert task("balance", account).delay().get(PATIENCE) == decimal.Decimal("-6.00")
    assert group(task("has_connection") for _ in range(6))().get(PATIENCE) == [False] * 6

    waiting = task("await_account", "from beat").delay()
    with project.celery("--quiet", "--app=mysite", "beat"):
        assert waiting.get(PATIENCE) == "from beat"
