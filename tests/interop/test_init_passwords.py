"""`init` keeps an app's passwords out of the config, which still runs as it is written."""

import json
import stat
import subprocess
import sys
import tomllib
from urllib.parse import quote

import pytest
from celery_client import client

from rig.waiting import PATIENCE

PASSWORD = "hunter2 /@:é#"
IN_URL = quote(PASSWORD, safe="")


def init(project, framework="celery", app="tasks"):
    """Gives the config, after checking that neither it nor the output has a password."""
    arguments = "init", f"--{framework}", app, "--python", sys.executable
    done = project.rig.cli(*arguments, config=project.file, env=project.env)
    assert "hunter2" not in project.file.read_text() + done.stdout + done.stderr
    return tomllib.loads(project.file.read_text())


def password(project, section):
    file = project.rig.folder / section["password_file"]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    return file.read_text().removesuffix("\n")


@pytest.mark.parametrize(("framework", "app"), [("celery", "tasks"), ("dramatiq", "actors")])
def test_the_brokers_password_goes_to_a_file_that_git_ignores(project, framework, app):
    nodes = [f"amqp://shop:{IN_URL}@127.0.0.1:{port}/shop" for port in (1, 2)]
    project.env["APP_BROKER"] = ";".join(nodes)

    amqp = init(project, framework, app)["amqp"]

    assert amqp["url"] == ["amqp://shop@127.0.0.1:1/shop", "amqp://shop@127.0.0.1:2/shop"]
    assert password(project, amqp) == PASSWORD
    subprocess.run(["git", "init", "--quiet"], cwd=project.rig.folder, check=True)
    search = ["git", "grep", "--untracked", "--quiet", "hunter2"]
    assert subprocess.run(search, cwd=project.rig.folder).returncode == 1


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        (f"redis://shop:{IN_URL}@127.0.0.1:1/3", {}),
        (f"redis://shop@127.0.0.1:1/3?password={IN_URL}", {}),
        ("redis://127.0.0.1:1/3", {"redis_username": "shop", "redis_password": PASSWORD}),
    ],
    ids=["login", "query", "settings"],
)
def test_so_does_that_of_redis_wherever_the_app_has_it(project, url, settings):
    project.env |= {"APP_REDIS": url, "APP_SETTINGS": json.dumps(settings)}

    redis = init(project)["redis"]

    assert (redis["url"], password(project, redis)) == ("redis://shop@127.0.0.1:1/3", PASSWORD)


def test_a_second_config_leaves_the_password_of_the_first_alone(project):
    sections = []
    for ending in "aba":
        project.env["APP_BROKER"] = f"amqp://shop:hunter2{ending}@127.0.0.1:1"
        project.file.unlink(missing_ok=True)
        sections.append(init(project)["amqp"])

    assert [password(project, each) for each in sections] == ["hunter2a", "hunter2b", "hunter2a"]


def test_the_config_runs_with_no_further_step(project):
    rig = project.rig
    server = rig.private_redis()
    rig.redis.config_set("requirepass", PASSWORD)
    rig.redis_url = project.env["APP_REDIS"] = server.url.replace("//", f"//:{IN_URL}@")
    init(project)

    daemon = project.start(jobs={"deposit": {"write": "account:${payload[0][0]}"}})

    assert client(rig).send_task("tasks.deposit", ("ada", 5)).get(PATIENCE)["key"] == "account:ada"
    daemon.wait_settled("done")
    assert rig.cli("state", "get", "account:ada", config=project.config).stdout.strip()[-1] == "5"
