"""The Python package: plain functions, and installing it."""

import json
import shutil
import subprocess
import sys

import pytest

from rig import ROOT


@pytest.fixture
def config(project):
    rig = project.rig
    handler = {"kind": "process", "command": [sys.executable, "functions.py"], "in_flight": 3}
    jobs = {name: {"type": name} for name in ("visit", "later", "meet", "ends-badly", "forgotten")}
    jobs["visit"] |= {"write": ["visits", "stale", "untouched"], "read": ["prices"]}
    keys = ["session", "account", "cart", "other"]
    jobs["log_in"] = {"type": "log_in", "write": keys, "state_expiry": "10m"}
    jobs["tally"] = {"type": "tally", "write": "sum", "batch": {"size": 10}}
    defaults = {"queue": rig.queue, "handler": "app"}
    return rig.config(defaults=defaults, handlers={"app": handler}, jobs={"work": None, **jobs})


def reply(project, *arguments):
    tried = project.rig.cli("try", "--json", *arguments, env=project.env, expect=None)
    return json.loads(tried.stdout, parse_int=float)["reply"]


def test_only_the_state_that_a_function_changed_is_committed(project, config):
    state = json.dumps({"visits": {"count": 1}, "stale": 1, "untouched": 1, "prices": [1]})
    body = '{"page": "/", "payload": 1.10}'

    assert reply(project, "visit", body, "--state", state) == {
        "outcome": "done",
        "state": {"visits": {"count": 2}, "stale": None},
        "result": {"keys": ["prices"], "fence": True, "body": body},
        "enqueue": [{"job": "meet", "payload": {"page": "/"}, "delay": "5m"}],
    }


def test_a_function_gives_each_key_its_expiry_also_one_that_it_does_not_change(project, config):
    rig = project.rig
    rig.start(env=project.env)
    rig.cli("state", "set", "cart", '["tea"]', "--expiry", "5m")

    rig.cli("enqueue", "log_in", '"ada"', "--wait")

    left = {
        key: rig.redis.ttl(f"{{{rig.namespace}}}:state:{key}")
        for key in config["jobs"]["log_in"]["write"]
    }
    assert left["account"] == -1 and 0 < left["other"] <= 600 < left["session"] <= 1800
    assert 1800 < left["cart"] <= 7200 and rig.state("cart") == ["tea"]


def test_a_batch_has_one_state_and_a_result_or_a_failure_for_each_job(project, config):
    bodies = ['{"n": 1, "x": 1.10}', '{"n": -1}', '{"n": 2, "jobs":[]}', '{"n": -2}']
    done = reply(project, "tally", *bodies, "--state", '{"sum": 10}')

    assert (done["state"], done["results"]) == ({"sum": 13}, [bodies[0], None, bodies[2], None])
    assert [(it["index"], it["outcome"]) for it in done["failed"]] == [(1, "defer"), (3, "retry")]
    assert [follow_up["payload"] for follow_up in done["enqueue"]] == [1, 2]


def test_a_function_may_be_async(project, config):
    assert reply(project, "later", "{}")["result"] == "later"


@pytest.mark.parametrize(
    ("job", "payload", "outcome", "after", "said"),
    [
        ("ends-badly", '"retry"', "retry", "1m", "busy"),
        ("ends-badly", '"reject"', "reject", None, "no such file: \\udcff"),
        ("ends-badly", '"defer"', "defer", "30s", ""),
        ("ends-badly", '"unavailable"', "unavailable", None, "the bank is down"),
        ("ends-badly", '"bug"', "retry", None, "in end\n"),
        ("ends-badly", '"not JSON"', "retry", None, "cannot be JSON"),
        ("ends-badly", "9" * 5000, "reject", None, "Python cannot read"),
        ("forgotten", "{}", "retry", None, "no function for 'forgotten'"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_ending_becomes_its_reply(project, config, job, payload, outcome, after, said):
    given = reply(project, job, payload)
    assert (given["outcome"], given.get("after")) == (outcome, after)
    assert said in given.get("error", "")


def test_threads_run_jobs_together_and_each_sees_its_own(project, config):
    rig = project.rig
    daemon, answers = rig.start(env=project.env), rig.new_queue("answers")
    rig.amqp.declare(answers, "classic")
    for n in range(30):
        rig.publish(n, type="meet", reply_to=answers, correlation_id=str(n))

    answered = {
        int(each.properties.correlation_id): each.payload for each in rig.amqp.take(answers, 30)
    }
    assert answered == {n: n for n in range(30)}
    assert daemon.stop() == 0


def test_the_package_installs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "python", clone / "python")
    git = "git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--message=test")

    pip, offline = (sys.executable, "-m", "pip", "--quiet"), ("--no-index", "--no-build-isolation")
    run(*pip, "wheel", *offline, clone / "python")
    [wheel] = tmp_path.glob("leasehold-*.whl")
    for name, source in {
        "wheel": wheel,
        "git": f"git+{clone.as_uri()}#subdirectory=python",
    }.items():
        run(*pip, "install", *offline, "--target", name, source)
        # With nothing else on the path, so it needs no other package.
        imports = f"import sys; sys.path.insert(0, {name!r}); import leasehold; leasehold.serve"
        run(sys.executable, "-I", "-S", "-c", imports)
        for file in ("py.typed", "celery/__main__.py", "dramatiq/__main__.py"):
            assert (tmp_path / name / "leasehold" / file).exists()
