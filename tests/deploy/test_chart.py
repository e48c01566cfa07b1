"""The chart's promises, checked on what Helm renders."""

import json
import subprocess
import sys

import pytest
import yaml
from chart import BASE, CHART, EXAMPLES, JOB, helm, refusal, render

from rig import BINARY
from rig.daemon import environment
from rig.rig import merged


def with_config(**config):
    return merged(BASE, {"config": config})


def with_job(**settings):
    return with_config(jobs={"work": settings})


VARIANTS = {
    **{path.stem: yaml.safe_load(path.read_text()) for path in EXAMPLES},
    "minimal": BASE,
    "hpa": BASE | {"autoscaling": {"enabled": True}, "handlerFiles": {"a.sh": "  indented\n"}},
    "injected": BASE | {"inject": {"enabled": True, "image": "leasehold:1"}},
    "inline secrets": with_config(
        amqp={"url": "amqp://u:p@rabbitmq"},
        redis={"password": "p", "sentinel": {"name": "main", "url": ["redis://:s@a", "redis://b"]}},
        console={"listen": "0.0.0.0:9465", "token": "t"},
    ),
    "replicas counted": with_config(redis={"wait_for_replicas": 2}),
    "replicas found": with_config(redis={"wait_for_replicas": "auto"}),
    "large numbers": with_config(
        bounds={"held": 4_000_000_000},
        queues={"bank": {"arguments": {"x-max-length": 10_000_000}}},
        jobs={"work": {"retry": {"attempts": 1_000_000}}},
    ),
}
variants = pytest.mark.parametrize("values", VARIANTS.values(), ids=list(VARIANTS))


@pytest.mark.parametrize("values", [{}, *VARIANTS.values()], ids=["defaults", *VARIANTS])
def test_helm_lint_is_clean(values):
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout + done.stderr


@variants
def test_the_daemon_accepts_the_rendered_config(values, tmp_path):
    path = tmp_path / "leasehold.yaml"
    path.write_text(render(values).config_text)
    command = [BINARY, "check", "--config", path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@variants
def test_every_pod_meets_the_restricted_profile_and_can_write_to_tmp(values):
    for pod in (each["spec"] for each in render(values).pods):
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert not pod["automountServiceAccountToken"]
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
            assert {"name": "tmp", "mountPath": "/tmp"} in container["volumeMounts"]


@pytest.mark.parametrize(
    ("file", "flag"), [("values.schema.json", ""), ("files/live-keys.json", "--live-keys")]
)
def test_the_generated_files_are_up_to_date(file, flag):
    script = CHART.parent / "values_schema.py"
    current = subprocess.check_output([sys.executable, script, flag], text=True)
    assert (CHART / file).read_text() == current, f"run: python3 {script} {flag} > {CHART / file}"


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"replicaCont": 3}, "replicaCont"),
        ({"keda": {"enable": True}}, "enable"),
        ({"secrets": {"amqpUrl": {"nmae": "x"}}}, "nmae"),
        ({"schedules": {"a": {"schedule": "@daily", "job": "work", "paylod": 1}}}, "paylod"),
        (with_config(pool={"concurency": 3}), "concurency"),
        (with_job(timout="1s"), "timout"),
    ],
)
def test_a_misspelt_key_is_refused_by_name(values, key):
    assert key in refusal(BASE | values)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"keda": {"enabled": True}}, "keda.managementUrl.name"),
        (VARIANTS["production"] | {"autoscaling": {"enabled": True}}, "enable one of them"),
        ({"sidecar": {"enabled": True}}, "give an image"),
        ({"schedules": {"a": {"schedule": "@daily", "job": "wrok"}}}, 'no job "wrok"'),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Lost"]}}, 'no alert "Lost"'),
        (with_config(admin={"listen": "127.0.0.1:9464"}), "probes must reach it"),
        (with_job(timeout="30"), "is not a duration"),
        (with_job(timeout="3 fortnights"), "is not a duration"),
    ],
)
def test_values_that_cannot_work_are_refused_with_advice(values, advice):
    assert advice in refusal(BASE | values)


def test_releases_share_no_locks_unless_told_to():
    assert render(BASE).config["namespace"] == "shop.bank"
    assert render(with_config(namespace="ours")).config["namespace"] == "ours"


@pytest.mark.parametrize(
    ("timeouts", "seconds"),
    [
        ([None], 300),
        (["10s", "2m", "45s"], 120),
        (["10s", None], 300),
        (["1h 30m"], 5400),
        (["2 Minutes"], 120),
        (["1.5m"], 90),
        (["250ms"], 1),
        (["30d"], 2_592_000),
    ],
)
def test_the_drain_covers_the_longest_timeout_and_the_grace_period_the_drain(timeouts, seconds):
    jobs = {f"job{n}": merged(JOB, {"timeout": each}) for n, each in enumerate(timeouts)}
    rendered = render({"config": {"jobs": jobs}})
    assert rendered.config["shutdown"]["drain"] == f"{seconds}s"
    assert rendered.worker["spec"]["terminationGracePeriodSeconds"] == seconds + 10


def test_a_drain_that_is_set_decides_the_grace_period():
    rendered = render(with_config(shutdown={"drain": "1m 5s"}))
    assert rendered.config["shutdown"]["drain"] == "1m 5s"
    assert rendered.worker["spec"]["terminationGracePeriodSeconds"] == 75


@pytest.mark.parametrize(
    ("config", "name", "secret"),
    [
        ({"amqp": {"password": "hunter2: 'é\" $1"}}, "amqpPassword", "hunter2: 'é\" $1"),
        ({"amqp": {"url": "amqp://u:hunter2%40+%2f@mq/%2f"}}, "amqpPassword", "hunter2@+/"),
        ({"amqp": {"url": "amqp://u:hunter2/?#@%z@mq"}}, "amqpPassword", "hunter2/?#@%z"),
        (
            {"amqp": {"url": ["amqp://u:hunter2@a", "amqp://u:hunter2@b"]}},
            "amqpPassword",
            "hunter2",
        ),
        ({"amqp": {"url": "amqp://u:hunter2@mq", "password": "wins"}}, "amqpPassword", "wins"),
        ({"redis": {"url": "redis://:hunter2@redis:6379/1"}}, "redisPassword", "hunter2"),
        (
            {"redis": {"sentinel": {"name": "m", "url": "redis://s", "password": "hunter2"}}},
            "sentinelPassword",
            "hunter2",
        ),
        ({"console": {"token": "hunter2"}}, "consoleToken", "hunter2"),
    ],
)
def test_a_password_in_the_config_moves_to_a_secret(config, name, secret):
    rendered = render(with_config(**config))
    assert rendered.secrets == {name: secret}
    assert f"/etc/leasehold-secrets/{name}" in rendered.config_text
    assert "hunter2" not in rendered.public_text + rendered.config_text


def test_a_url_loses_only_its_password():
    config = render(
        with_config(
            amqp={"url": "amqp://u:p@mq:5672/%2f?heartbeat=5"}, redis={"url": "redis://:p@[::1]/2"}
        )
    ).config
    assert config["amqp"]["url"] == "amqp://u@mq:5672/%2f?heartbeat=5"
    assert config["redis"]["url"] == "redis://[::1]/2"


HTTP = {"kind": "http", "command": None, "url": "http://api"}
IN_OWN_FILE = {"configFile": "/app/leasehold.toml", "config": {"shutdown": {"drain": "1m"}}}
URLS_WITH_SECRETS = [
    {"amqp": {"management_url": "https://monitor:hunter2@mq:15671"}},
    {"redis": {"url": "redis://hunter2@redis"}},
    {"redis": {"sentinel": {"name": "main", "url": "redis://sentinel?auth=hunter2"}}},
    {"databases": {"main": {"url": "postgres://db/shop?sslpassword=hunter2"}}},
]


@pytest.mark.parametrize(
    "values",
    [
        *(with_config(**config) for config in URLS_WITH_SECRETS),
        *(merged(IN_OWN_FILE, {"config": config}) for config in URLS_WITH_SECRETS),
        with_job(handler={"env": {"DB_PASSWORD": "hunter2"}}),
        with_job(handler={"env": {"SENTRY_DSN": "https://hunter2@sentry/1"}}),
        with_job(handler={"command": ["charge", "--key=hunter2"]}),
        with_job(handler=HTTP | {"url": "https://hooks/services/hunter2"}),
        with_job(handler=HTTP | {"headers": {"X-Signature": "hunter2"}}),
        with_config(handlers={"app": JOB["handler"] | {"env": {"PIN": "hunter2"}}}),
        BASE | {"tracing": {"endpoint": "https://shop:hunter2@collector"}},
    ],
)
def test_a_secret_under_any_name_reaches_the_daemon_and_shows_only_in_secrets(values):
    values = values | {"schedules": {"nightly": {"schedule": "@daily", "job": "work"}}}
    rendered = render(values)
    notes = helm("install", "--dry-run=client", "bank", values=values).stdout.split("NOTES:")[1]

    assert "hunter2" not in rendered.public_text + notes
    file = "" if "configFile" in values else rendered.config_text
    assert "hunter2" in file + json.dumps(rendered.environment(rendered.worker))
    changed = render(json.loads(json.dumps(values).replace("hunter2", "hunter3")))
    assert changed.worker != rendered.worker, "the pods must restart to read it"


def test_a_schedule_whose_runs_would_be_duplicates_is_refused():
    schedule = {"schedules": {"often": {"schedule": "* * * * *", "job": "work"}}}
    assert "dropped as a duplicate" in refusal(with_job(id="${payload.a}") | schedule)
    for job in {"id": "${properties.message_id}"}, {"id": "${payload.a}", "remember": "0s"}:
        assert render(with_job(**job) | schedule).all("CronJob")
    nightly = {"schedules": {"nightly": {"schedule": "0 3 * * *", "job": "work"}}}
    assert render(with_job(id="${payload.a}") | nightly).all("CronJob")
    assert "dropped as a duplicate" in refusal(with_job(id="${payload.a}", remember="1d") | nightly)


def test_existing_secrets_replace_what_the_config_says():
    values = with_config(amqp={"url": "amqp://u:stale@mq"}, redis={"password": "stale"})
    secrets = {"amqpUrl": {"name": "mq"}, "redisPassword": {"name": "redis", "key": "auth"}}
    rendered = render(values | {"secrets": secrets})
    assert not rendered.secrets
    assert "password_file" not in rendered.config["amqp"]
    assert rendered.config["redis"] == {"password_file": "/etc/leasehold-secrets/redisPassword"}
    url = {"secretKeyRef": {"name": "mq", "key": "url"}}
    password = {"secret": {"name": "redis", "items": [{"key": "auth", "path": "redisPassword"}]}}
    for pod in (each["spec"] for each in rendered.pods):
        assert {"name": "LEASEHOLD__AMQP__URL", "valueFrom": url} in pod["containers"][0]["env"]
        assert {"name": "secrets", "projected": {"sources": [password]}} in pod["volumes"]


def test_a_databases_password_moves_to_a_secret_or_comes_from_one():
    values = with_config(
        databases={
            "main": {"url": "postgres://app:hunter2@db/shop?sslmode=require"},
            "stock": {"url": "postgres://app:stale@db/stock"},
        }
    )
    given = {"stock": {"password": {"name": "pg"}, "ca": {"name": "pg", "key": "root"}}}
    rendered = render(values | {"secrets": {"databases": given | {"old": {"url": {"name": "x"}}}}})
    folder = "/etc/leasehold-secrets/database-"
    assert rendered.secrets == {"database-main-password": "hunter2"}
    assert rendered.config["databases"] == {
        "main": {
            "url": "postgres://app@db/shop?sslmode=require",
            "password_file": f"{folder}main-password",
        },
        "stock": {
            "url": "postgres://app@db/stock",
            "password_file": f"{folder}stock-password",
            "tls": {"ca_file": f"{folder}stock-ca"},
        },
        "old": {},
    }
    url = {"secretKeyRef": {"name": "x", "key": "url"}}
    for pod in (each["spec"] for each in rendered.pods):
        variables = pod["containers"][0]["env"]
        assert {"name": "LEASEHOLD__DATABASES__OLD__URL", "valueFrom": url} in variables
        [sources] = (each["projected"]["sources"] for each in pod["volumes"] if "projected" in each)
        assert [item for source in sources for item in source["secret"].get("items", [])] == [
            {"key": "root", "path": "database-stock-ca"},
            {"key": "password", "path": "database-stock-password"},
        ]
    assert "no such database" in refusal(with_config() | {"secrets": {"databases": given}})


TUNABLE = with_config(shutdown={"drain": "30s"}, amqp={"password": "old"})


@pytest.mark.parametrize(
    "change",
    [
        {"log": {"level": "debug"}},
        {"pool": {"concurrency": 3}},
        {"locks": {"lease": "3s", "max_wait": "1m"}},
        {"amqp": {"password": "new"}},
        {"jobs": {"work": {"concurrency": 2, "timeout": "1h", "retry": {"attempts": 2}}}},
        {"jobs": {"work": {"limit": {"rate": "1/s"}, "lease": "3s", "max_wait": "1m"}}},
        {"jobs": {"work": {"remember": "1d", "state_expiry": "1d"}}},
    ],
    ids=json.dumps,
)
def test_a_live_key_leaves_the_checksum_and_the_pods_alone(change):
    before, after = render(TUNABLE), render(merged(TUNABLE, {"config": change}))
    assert after.manifests != before.manifests
    assert after.worker == before.worker


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"log": {"format": "text"}}},
        {"config": {"namespace": "other"}},
        {"config": {"amqp": {"url": "amqp://other"}}},
        {"config": {"bounds": {"keys": 5}}},
        {"config": {"shutdown": {"drain": "31s"}}},
        {"config": {"queues": {"bank": {"prefetch": 5}}}},
        {"config": {"jobs": {"work": {"read": ["fees"]}}}},
        {"config": {"jobs": {"work": {"handler": {"command": ["false"]}}}}},
        {"config": {"jobs": {"more": JOB | {"queue": "more"}}}},
        {"console": {"enabled": True}},
        {"handlerFiles": {"bank.py": "pass"}},
    ],
    ids=json.dumps,
)
def test_a_key_that_needs_a_restart_changes_the_checksum(change):
    before, after = render(TUNABLE), render(merged(TUNABLE, change))
    assert after.worker["metadata"]["annotations"] != before.worker["metadata"]["annotations"]


def test_a_first_limit_changes_the_checksum_of_a_daemon_without_redis():
    without_redis = with_job(write=None)
    limited = merged(without_redis, {"config": {"jobs": {"work": {"limit": {"running": 1}}}}})
    assert render(limited).worker != render(without_redis).worker


def test_probes_and_scrapes_follow_the_admin_port():
    rendered = render(with_config(admin={"listen": "[::]:8000"}))
    (daemon,) = rendered.worker["spec"]["containers"]
    assert daemon["ports"] == [{"name": "metrics", "containerPort": 8000}]
    assert rendered.one("Service")["spec"]["ports"][0]["port"] == 8000
    paths = [daemon[f"{p}Probe"]["httpGet"]["path"] for p in ("startup", "liveness", "readiness")]
    assert paths == ["/livez", "/livez", "/readyz"]


def test_only_workers_are_selected():
    rendered = render(VARIANTS["production"])
    selectors = [
        rendered.one("Service")["spec"]["selector"],
        rendered.one("Deployment")["spec"]["selector"]["matchLabels"],
        rendered.one("PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
    ]
    for selector in selectors:
        selected = [p for p in rendered.pods if selector.items() <= p["metadata"]["labels"].items()]
        assert selected == [rendered.worker]


@pytest.mark.parametrize("variant", ["hpa", "production"])
def test_an_upgrade_does_not_reset_an_autoscalers_count(variant):
    assert "replicas" not in render(VARIANTS[variant]).one("Deployment")["spec"]


@pytest.mark.parametrize(
    ("job", "sections"),
    [
        ({}, {}),
        ({"write": ["a"]}, {}),
        ({"debounce": {"key": "a", "quiet": "1s"}}, {}),
        ({}, {"queues": {"bank": {"ordered": True}}}),
        ({}, {"schedules": {"nightly": {"cron": "0 0 * * *", "job": "work"}}}),
    ],
)
def test_a_config_that_needs_redis_and_names_none_is_warned_of(job, sections):
    work = {"queue": "bank", "handler": {"kind": "exec", "command": ["true"]}} | job
    values = {"config": {"jobs": {"work": work}} | sections}
    notes = helm("install", "--dry-run=client", "bank", values=values).stdout
    assert ("pods look for Redis" in notes) == bool(job or sections)


def test_the_console_is_off_until_enabled_and_then_on_loopback():
    assert "console" not in render(BASE).config
    enabled = render(BASE | {"console": {"enabled": True}})
    assert enabled.config["console"] == {"listen": "127.0.0.1:9465"}


def test_handler_files_arrive_unchanged():
    files = {"a.py": "  x = '{{ .Values }} é'\r\n\n\n", "1": "no newline"}
    assert files in [m["data"] for m in render(BASE | {"handlerFiles": files}).all("ConfigMap")]


def test_long_schedule_names_fit_and_stay_apart():
    schedule = {"schedule": "@daily", "job": "work"}
    rendered = render(BASE | {"schedules": {"x" * 60 + end: schedule for end in "ab"}})
    names = {each["metadata"]["name"] for each in rendered.all("CronJob")}
    assert [len(name) for name in names] == [52, 52]
