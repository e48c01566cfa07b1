"""`init` and `check`, where a config comes from, and what a bad one is told."""

import json
import re
import shlex
import tomllib
from urllib.parse import urlsplit

import pytest

from rig import ROOT, Rig, free_port, wait_for
from rig.rig import merged

SECRET = "s3cr3t-passw0rd"


def test_init_writes_a_config_and_a_handler_that_work_as_they_are(rig: Rig):
    config_file = rig.folder / "leasehold.toml"
    advice = rig.cli("init", config=config_file)
    [job] = tomllib.loads(config_file.read_text())["jobs"]
    ours = {
        "LEASEHOLD__NAMESPACE": rig.namespace,
        "LEASEHOLD__AMQP__URL": rig.amqp.url,
        "LEASEHOLD__REDIS__URL": rig.redis_url,
        "LEASEHOLD__ADMIN__LISTEN": "127.0.0.1:0",
        f"LEASEHOLD__JOBS__{job}__QUEUE": rig.queue,
    }
    daemon = rig.start(config_file, env=ours)

    suggested = re.search(r"leasehold (enqueue .*)", advice.stdout + advice.stderr)
    rig.cli(*shlex.split(suggested[1], comments=True), config=config_file, env=ours)

    daemon.wait_settled("done")


def test_init_overwrites_nothing(rig: Rig):
    config_file = rig.folder / "leasehold.toml"
    config_file.write_text("# mine\n")

    refused = rig.cli("init", config=config_file, expect=None)

    assert refused.returncode != 0
    assert "leasehold.toml" in refused.stderr
    assert config_file.read_text() == "# mine\n"


def test_check_accepts_the_example_and_uses_no_network(rig: Rig):
    broker, redis = rig.proxy(rig.amqp.url), rig.proxy(rig.redis_url)
    urls = {"LEASEHOLD__AMQP__URL": broker.url, "LEASEHOLD__REDIS__URL": redis.url}

    rig.cli("check", config=ROOT / "examples/bank/leasehold.toml", env=urls)

    assert broker.accepted == redis.accepted == 0


def test_yaml_is_read_and_the_environment_overrides_it(rig: Rig):
    config_file = rig.folder / "leasehold.yaml"
    config_file.write_text(f"""
namespace: {rig.namespace}
admin: {{listen: "127.0.0.1:0"}}
amqp:
  url: amqp://127.0.0.1:{free_port()}
pool:
  concurrency: 5
jobs:
  work:
    queue: {rig.queue}
    handler: {json.dumps(rig.handler.config())}
""")
    overrides = {"LEASEHOLD__AMQP__URL": rig.amqp.url, "LEASEHOLD__POOL__CONCURRENCY": "7"}

    daemon = rig.start(config_file, env=overrides)

    rig.publish({})
    daemon.wait_settled("done")
    assert daemon.metric("pool_slots") == 7


def test_variables_that_kubernetes_adds_for_a_service_are_not_config(rig: Rig):
    added = {"LEASEHOLD_PORT": "tcp://127.0.0.1:9464", "LEASEHOLD_SERVICE_HOST": "127.0.0.1"}

    assert rig.cli("check", env=added).returncode == 0


def test_a_file_saved_with_a_byte_order_mark_and_crlf_is_read(rig: Rig):
    config_file = rig.write_config(rig.config())
    config_file.write_bytes(b"\xef\xbb\xbf" + config_file.read_bytes().replace(b"\n", b"\r\n"))

    assert rig.cli("check", config=config_file).returncode == 0


def work(**settings) -> dict:
    return {"jobs": {"work": settings}}


@pytest.mark.parametrize(
    ("mistake", "key", "fix"),
    [
        ({"pool": {"concurency": 4}}, "concurency", "did you mean `concurrency`"),
        ({"pool": {"concurrency": 0}}, "pool.concurrency", "from 1"),
        ({"pool": {"concurrency": "many"}}, "pool.concurrency", "a whole number"),
        ({"locks": {"lease": "soon"}}, "locks.lease", "s"),
        ({"amqp": {"url": "http://127.0.0.1"}}, "amqp.url", "amqp://"),
        ({"bounds": {"body": "large"}}, "bounds.body", "iB"),
        (work(queue=None), "queue", "missing"),
        (work(queue="q" * 300), "queues.", "at most"),
        (work(write=["a:${payload.x"]), "jobs.work.write", "}"),
        (work(id="constant"), "jobs.work.id", "${payload"),
        (work(retry={"attempts": 0}), "jobs.work.retry.attempts", "from 1"),
        (work(retry={"max_delay": "31d"}), "jobs.work.retry.max_delay", "30"),
        (work(handler={"command": []}), "jobs.work.handler.command", "program"),
        (work(handler=None), "jobs.work", "handler"),
        ({"queues": {"q": {"prefetch": 0}}} | work(queue="q"), "prefetch", "1 to 65535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_exits_2_with_the_key_and_the_fix(rig: Rig, mistake, key, fix):
    config = merged(rig.config(), mistake)

    for command in ("check", "run"):
        refused = rig.cli(command, config=config, expect=2)
        assert key in refused.stderr
        assert fix in refused.stderr
        assert refused.stdout == ""


def test_an_unknown_variable_is_named(rig: Rig):
    refused = rig.cli("check", env={"LEASEHOLD__POOL__SIZE": "4"}, expect=2)

    assert "size" in refused.stderr


def test_a_missing_file_is_named_with_the_way_to_make_one(rig: Rig):
    refused = rig.cli("run", "--config", "absent.toml", expect=2)

    assert "absent.toml" in refused.stderr
    assert "init" in refused.stderr


@pytest.mark.parametrize(
    "text",
    [
        f'[amqp]\nurl = "amqp://app:{SECRET}@127.0.0.1',
        f'[amqp]\nurl = "amqp://app:{SECRET}@127.0.0.1:port"',
        f'[amqp]\nurl = "amqp://app:1/{SECRET}@127.0.0.1"',
        f'[amqp]\nurl = "redis://app:{SECRET}@127.0.0.1"',
        f"[amqp]\npassword = {SECRET}",
        f'[amqp]\npassword = ["{SECRET}"]',
        f'[redis]\npasword = "{SECRET}"',
        f'redis = "redis://:{SECRET}@127.0.0.1"',
    ],
)
def test_a_config_error_never_shows_a_password(rig: Rig, text):
    config_file = rig.folder / "leasehold.toml"
    config_file.write_text(text)

    refused = rig.cli("check", config=config_file, expect=2)

    assert SECRET not in refused.stdout + refused.stderr


def test_a_refused_login_is_reported_without_its_password(rig: Rig):
    def with_secret(url: str) -> str:
        parts = urlsplit(url)
        return parts._replace(netloc=f"nobody:{SECRET}@{parts.hostname}:{parts.port}").geturl()

    rig.config(
        amqp={"url": with_secret(rig.amqp.url)},
        redis={"url": with_secret(rig.redis_url)},
        log={"level": "debug"},
    )
    daemon = rig.start(ready=False)
    wait_for("RabbitMQ's refusal", lambda: "REFUSED" in daemon.output().upper())
    wait_for("Redis's refusal", lambda: "WRONGPASS" in daemon.output() or daemon.logs("uthenticat"))

    printed = [daemon.output(), daemon.get("/metrics")[1], daemon.get("/readyz")[1]]
    for command, code in [
        (["check"], 0),
        (["enqueue", "work", "1"], 1),
        (["state", "get", "k"], 1),
    ]:
        done = rig.cli(*command, expect=code)
        printed += [done.stdout, done.stderr]
    assert SECRET not in "".join(printed)
    assert daemon.is_running()


def test_passwords_can_come_from_a_file_and_from_the_environment(rig: Rig):
    awkward = "007 /?#@%"
    redis = rig.private_redis(f'requirepass "{awkward}"')
    parts = urlsplit(rig.amqp.url)
    (rig.folder / "password").write_text(f"{parts.password}\n")
    amqp = {
        "url": parts._replace(netloc=f"{parts.username}@{parts.hostname}:{parts.port}").geturl(),
        "password_file": str(rig.folder / "password"),
    }
    config = rig.config(amqp=amqp, redis={"url": redis.url}, jobs={"work": rig.job(write=["k"])})

    daemon = rig.start(config, env={"LEASEHOLD__REDIS__PASSWORD": awkward})

    rig.publish({})
    daemon.wait_settled("done")


@pytest.mark.parametrize("path", ["", "/", "/%2f"])
def test_each_spelling_of_the_default_vhost_connects(rig: Rig, path):
    url = urlsplit(rig.amqp.url)._replace(path=path).geturl()

    daemon = rig.start(rig.config(amqp={"url": url}))

    rig.publish({})
    daemon.wait_settled("done")
