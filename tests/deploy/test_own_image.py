"""The chart with the user's own image, containers and config file."""

import json
import subprocess
from pathlib import Path

import pytest
from chart import BASE, helm, refusal, render

from rig import BINARY
from rig.daemon import environment
from rig.rig import merged

SCHEDULE = {"schedules": {"nightly": {"schedule": "@daily", "job": "work"}}}
INJECTED = {"image": {"repository": "shop"}, "inject": {"enabled": True, "image": "leasehold:1"}}
DRAIN = {"config": {"shutdown": {"drain": "2m"}}}
IN_MAP = DRAIN | {"existingConfigMap": {"name": "ours", "key": "shop.toml"}}
IN_IMAGE = DRAIN | {"configFile": "/etc/leasehold/shop.toml"}
OWN_FILE = """
namespace = "from-the-file"
admin.listen = "127.0.0.1:1"
jobs.work = { queue = "shop", handler = { kind = "exec", command = ["true"] } }
"""


def volume_at(pod, container, path):
    """The volume that holds a path."""
    mounts = [m for m in container["volumeMounts"] if Path(path).is_relative_to(m["mountPath"])]
    return next((v for m in mounts for v in pod["volumes"] if v["name"] == m["name"]), None)


def test_every_pod_runs_the_binary_that_its_init_container_copies(tmp_path):
    pods = [pod["spec"] for pod in render(BASE | SCHEDULE | INJECTED).pods]
    assert len(pods) == 3 and pods[0]["shareProcessNamespace"]
    for pod in pods:
        [installer], [container] = pod["initContainers"], pod["containers"]
        [subcommand, folder], [program] = installer["args"], container["command"]
        assert (installer["image"], container["image"]) == ("leasehold:1", "shop:0.2.0")
        assert "emptyDir" in volume_at(pod, installer, folder)
        assert volume_at(pod, installer, folder) == volume_at(pod, container, program)

    subprocess.run([BINARY, subcommand, f"{tmp_path}{folder}"], env={}, check=True)
    subprocess.run([f"{tmp_path}{program}", *pods[0]["containers"][0]["args"], "-h"], check=True)


@pytest.mark.parametrize("values", [BASE, BASE | INJECTED])
def test_a_command_replaces_the_entry_point_of_every_pod(values):
    command = ["/entrypoint.sh", "a b"]
    for pod in render(values | SCHEDULE | {"command": command}).pods:
        assert pod["spec"]["containers"][0]["command"] == command


def test_by_default_the_entry_point_is_kept_and_nothing_is_added():
    pod = render(BASE).worker["spec"]
    assert "command" not in pod["containers"][0]
    assert not {"initContainers", "shareProcessNamespace"} & pod.keys()


def test_further_containers_join_the_workers_alone():
    migrate, proxy = ({"name": name, "image": "x", "args": ["{{ a }}"]} for name in "mp")
    more = {"initContainers": [migrate], "extraContainers": [proxy]}
    sidecar = {"sidecar": {"enabled": True, "image": "app"}}
    worker, *others = (p["spec"] for p in render(BASE | SCHEDULE | INJECTED | more | sidecar).pods)

    installer, second, handler = worker["initContainers"]
    assert (installer["name"], second, handler["name"]) == ("install-leasehold", migrate, "handler")
    assert worker["containers"][1:] == [proxy]
    assert [len(pod["containers"] + pod["initContainers"]) for pod in others] == [2, 2]


@pytest.mark.parametrize(("values", "source"), [(IN_MAP, {"name": "ours"}), (IN_IMAGE, None)])
def test_an_own_file_is_not_hidden(values, source):
    rendered = render(values | SCHEDULE)
    assert not rendered.all("ConfigMap")
    assert rendered.worker["spec"]["terminationGracePeriodSeconds"] == 130
    for pod in (each["spec"] for each in rendered.pods):
        [container] = pod["containers"]
        path = "/etc/leasehold/shop.toml"
        assert {"name": "LEASEHOLD_CONFIG", "value": path} in container["env"]
        assert (volume_at(pod, container, path) or {}).get("configMap") == source


def test_the_values_override_an_own_file_and_leave_it_its_namespace(tmp_path):
    config = {
        "amqp": {"url": "amqp://u:hunter2@mq/$(a)"},
        "redis": {"url": "redis://replaced"},
        "bounds": {"held": 4_000_000_000},
    }
    more = {"config": config, "console": {"enabled": True}, "secrets": {"redisUrl": {"name": "r"}}}
    rendered = render(merged(IN_MAP, more))
    entries = rendered.worker["spec"]["containers"][0]["env"]
    assert len({each["name"] for each in entries}) == len(entries)
    assert "hunter2" not in rendered.public_text

    (tmp_path / "shop.toml").write_text(OWN_FILE)
    env = rendered.environment(rendered.worker)
    check = [BINARY, "check", "--print", "--config", tmp_path / "shop.toml"]
    read = json.loads(subprocess.check_output(check, env=environment(env)))
    assert (read["namespace"], read["shutdown"]["drain"]) == ("from-the-file", "2m")
    assert read["amqp"]["url"] == ["amqp://***@mq/$(a)"]
    assert read["amqp"]["password_file"] == "/etc/leasehold-secrets/amqpPassword"
    assert read["bounds"]["held"] == "3906250KiB"
    assert (read["admin"]["listen"], read["console"]["listen"]) == (
        "0.0.0.0:9464",
        "127.0.0.1:9465",
    )


def test_kubernetes_expands_nothing_in_an_override():
    pod = render(merged(IN_MAP, {"config": {"amqp": {"password_file": "/$(a)"}}})).worker
    variable = {"name": "LEASEHOLD__AMQP__PASSWORD_FILE", "value": "/$$(a)"}
    assert variable in pod["spec"]["containers"][0]["env"]


def test_keda_watches_the_queues_that_are_listed_for_an_own_file():
    keda = {"enabled": True, "managementUrl": {"name": "mq"}, "queues": ["shop"]}
    [trigger] = render(IN_MAP | {"keda": keda}).one("ScaledObject")["spec"]["triggers"]
    assert trigger["metadata"]["queueName"].startswith("^shop(")


def test_the_notes_fit_the_values():
    own = helm("install", "--dry-run=client", "bank", values=IN_IMAGE).stdout.split("NOTES:")[1]
    assert "WARNING" not in own and "that /etc/leasehold/shop.toml gives" in own
    injected = helm("install", "--dry-run=client", "bank", values=BASE | INJECTED).stdout
    assert "-- /opt/leasehold/leasehold status" in injected


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({}, "add one under config.jobs"),
        ({"configFile": "/app/leasehold.toml"}, "config.shutdown.drain"),
        (IN_MAP | IN_IMAGE, "not both"),
        (merged(IN_MAP, BASE), "config.jobs: with existingConfigMap"),
        (merged(IN_MAP, {"config": {"amqp": {"url": ["amqp://a"]}}}), "cannot hold a list"),
        (merged(IN_MAP, {"existingConfigMap": {"key": "config"}}), "toml"),
        (IN_MAP | {"keda": {"enabled": True}}, "keda.queues"),
        (BASE | {"inject": {"enabled": True}}, "inject.image"),
    ],
)
def test_values_that_cannot_work_are_refused_with_advice(values, advice):
    assert advice in refusal(values)


@pytest.mark.parametrize(
    "values",
    [
        {"env": [{"name": "LEASEHOLD_CONFIG", "value": "/app/leasehold.toml"}]},
        {"env": [{"name": "LEASEHOLD__JOBS__WORK__QUEUE", "value": "shop"}]},
        {"envFrom": [{"configMapRef": {"name": "jobs"}}]},
    ],
)
def test_jobs_may_come_from_variables(values):
    assert render(values).config["namespace"] == "shop.bank"
