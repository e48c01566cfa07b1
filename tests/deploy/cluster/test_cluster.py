"""The chart and the image on a real cluster. scripts/e2e-kubernetes runs this."""

import json
import os
import re
import secrets
import subprocess
import threading
from collections import Counter
from contextlib import closing
from itertools import groupby
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest
import yaml
from cluster import CHART, PATIENCE, Namespace, Release
from outside import Prometheus, Record, steady_load

from rig import ROOT, Amqp, RabbitMQ, Redis, bank, free_port, wait_for
from rig.ports import is_listening
from rig.rig import merged

HOST = os.environ["LEASEHOLD_E2E_HOST_IP"]
PASSWORD = f"{secrets.token_hex(12)}@/:%?"
EXAMPLES = CHART.parent / "examples"
HANDLER_FILES = [bank.FOLDER / "bank.py", Path(__file__).with_name("witness.py")]


def image(variable):
    repository, tag = os.environ[variable].rsplit(":", 1)
    return {"repository": repository, "tag": tag}


def eventually(what, condition):
    return wait_for(what, condition, PATIENCE, every=0.5)


@pytest.fixture(scope="module")
def rabbitmq(tmp_path_factory):
    server = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"))
    listener = f"{HOST}:{server.port}"
    server.config |= {"listeners.tcp.pods": listener, "default_user": "bank"}
    server.config |= {"default_pass": PASSWORD}
    server.url = f"amqp://bank:{quote(PASSWORD, safe='')}@{listener}/%2f"
    with server:
        yield server


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    config = f"bind 127.0.0.1 {HOST}\nrequirepass {PASSWORD}"
    with Redis(tmp_path_factory.mktemp("redis"), config) as server:
        yield server


@pytest.fixture(scope="module")
def record():
    with Record(HOST) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def namespace(rabbitmq, redis, record):
    namespace = Namespace(os.environ["LEASEHOLD_E2E_CONTEXT"], f"e2e-{secrets.token_hex(4)}")
    kubectl = namespace.kubectl
    kubectl("create", "namespace", namespace.name)
    try:
        kubectl("label", "ns", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
        keys = {
            "redis-url": f"redis://{HOST}:{redis.port}",
            "password": PASSWORD,
            "token": "sesame",
        }
        literals = (f"--from-literal={key}={value}" for key, value in keys.items())
        kubectl("create", "secret", "generic", "bank-servers", *literals)
        yield namespace
    finally:
        kubectl("delete", "namespace", namespace.name)


@pytest.fixture
def release(namespace, rabbitmq, record):
    """The bank example, not yet installed. RabbitMQ's password is inline, and Redis's a Secret."""
    name = f"bank-{secrets.token_hex(2)}"
    transfer = {"queue": name, "timeout": "30s", "handler": {"command": ["python3", "witness.py"]}}
    changes = {
        "image": image("LEASEHOLD_E2E_IMAGE"),
        "replicaCount": 1,
        "secrets": {"amqpUrl": None, "redisPassword": {"name": "bank-servers"}},
        "config": {"amqp": {"url": rabbitmq.url}, "jobs": {"transfer": transfer}},
        "handlerFiles": {path.name: path.read_text() for path in HANDLER_FILES},
        "env": [{"name": "WITNESS", "value": record.address}],
    }
    example = yaml.safe_load((EXAMPLES / "bank.yaml").read_text())
    release = Release(namespace, name, merged(example, changes))
    record.lines.clear()
    yield release
    # Pytest shows this for a test that failed.
    print(namespace.kubectl("get", "events", "--field-selector", "type=Warning"))
    print(namespace.kubectl("logs", "--selector", release.selector, "--tail=30", "--prefix"))
    namespace.helm("uninstall", name, "--ignore-not-found")


@pytest.fixture
def amqp(rabbitmq):
    with closing(Amqp(rabbitmq.url)) as client:
        yield client


def slow_transfer(name, seconds):
    """On an account of its own, so that it holds up no other."""
    return {"transfer_id": name, "from": name, "to": name, "amount": 1, "seconds": seconds}


def assert_exact_balances(release, record, sent):
    ids = {transfer["transfer_id"] for transfer in sent}
    eventually("every transfer to start", lambda: ids <= {line["id"] for line in record.lines[:]})
    expected = bank.balances(sent)

    def balances():
        lines = release.exec("leasehold", "state", "get", *expected).splitlines()
        return dict(zip(expected, map(json.loads, lines), strict=True))

    eventually("every balance to be exact", lambda: balances() == expected)


def assert_orphans_are_reaped(release):
    orphan = release.exec("sh", "-c", "sleep 1 >/dev/null 2>&1 & echo $!").strip()
    eventually("the orphan to be reaped", lambda: orphan not in release.exec("ls", "/proc").split())


def is_done(release, job_id):
    command = [*release.namespace.kubectl_command, "exec", release.deployment, "--"]
    result = [*command, "leasehold", "result", "transfer", job_id]
    return subprocess.run(result, capture_output=True).returncode == 0


def metric(address, name):
    with urlopen(f"http://{address}/metrics") as response:
        return sum(map(float, re.findall(rf"^{name} (.*)", response.read().decode(), re.MULTILINE)))


def wait_until_every_pod_works(release, record):
    pods = set(release.pods())
    eventually("each pod to work", lambda: pods <= {line["pod"] for line in record.lines[:]})
    return pods


def repeated(record):
    return [job for job, runs in Counter(line["id"] for line in record.lines).items() if runs > 1]


def test_scaling_and_a_rollout_under_load_run_no_job_twice(release, rabbitmq, amqp, record):
    def occupy_every_pod(pods):
        """So that whichever pods are stopped next have a job to drain."""
        busy = set()
        while busy != pods:
            name = f"slow-{len(slow)}"
            slow.append(name)
            amqp.publish(release.name, slow_transfer(name, seconds=15))
            busy.add(eventually(f"{name} to start", lambda name=name: record.of(name))[0]["pod"])

    sent, slow = [], []
    release.apply(config={"jobs": {"transfer": {"handler": {"processes": 8}}}})
    with steady_load(rabbitmq.url, release.name, sent):
        wait_until_every_pod_works(release, record)
        release.apply(replicaCount=4)
        occupy_every_pod(wait_until_every_pod_works(release, record))
        release.apply(replicaCount=2)
        before = wait_until_every_pod_works(release, record)
        occupy_every_pod(before)
        release.apply(config={"bounds": {"keys": 100}})
        assert not before & wait_until_every_pod_works(release, record)

    assert_exact_balances(release, record, sent)
    for name in slow:
        eventually(f"{name} to be done", lambda name=name: is_done(release, name))
    assert repeated(record) == []


def test_an_upgrade_from_the_last_release_under_load_runs_no_job_twice(
    release, rabbitmq, record, tmp_path
):
    archive = ["git", "-C", ROOT, "archive", f"{os.environ['LEASEHOLD_E2E_RELEASE']}:deploy/helm"]
    subprocess.run(["tar", "-xC", tmp_path], input=subprocess.check_output(archive), check=True)
    sent = []
    release.apply(tmp_path / "leasehold", image=image("LEASEHOLD_E2E_OLD_IMAGE"), replicaCount=3)
    with steady_load(rabbitmq.url, release.name, sent):
        old = wait_until_every_pod_works(release, record)
        release.apply(image=image("LEASEHOLD_E2E_IMAGE"))
        assert not old & wait_until_every_pod_works(release, record)

    assert_exact_balances(release, record, sent)
    assert repeated(record) == []


def test_an_ordered_queue_keeps_its_order_through_a_rollout_and_a_lost_sequencer(
    release, rabbitmq, record
):
    def sequencer():
        addresses = {name: pod["status"]["podIP"] for name, pod in release.pods().items()}
        is_it = "leasehold_order_sequencer{.*}"
        return next((pod for pod, ip in addresses.items() if metric(f"{ip}:9464", is_it)), None)

    sent = []
    release.apply(replicaCount=3, config={"queues": {release.name: {"ordered": True}}})
    with steady_load(rabbitmq.url, release.name, sent):
        wait_until_every_pod_works(release, record)
        release.apply(config={"bounds": {"keys": 100}})
        wait_until_every_pod_works(release, record)
        lost = eventually("a pod to be the sequencer", sequencer)
        release.namespace.kubectl("delete", "pod", lost, "--force", "--grace-period=0")
        release.wait_settled()
        wait_until_every_pod_works(release, record)

    assert_exact_balances(release, record, sent)
    started = [line["id"] for line in record.lines]
    for account in bank.ACCOUNTS:
        expected = [each["transfer_id"] for each in sent if account in (each["from"], each["to"])]
        # A transfer that was cut short starts again, before any later one does.
        assert [job for job, _ in groupby(filter(set(expected).__contains__, started))] == expected


def test_the_binary_is_put_into_an_image_whose_entry_point_is_not_used(release, amqp, record):
    """The last release's image stands for the user's: it has Python, and no `install` command."""
    inject = {"enabled": True, "image": os.environ["LEASEHOLD_E2E_IMAGE"]}
    release.apply(image=image("LEASEHOLD_E2E_OLD_IMAGE"), inject=inject)
    amqp.publish(release.name, slow_transfer("injected", 0))
    [run] = eventually("the transfer to start", lambda: record.of("injected"))
    assert release.exec("readlink", f"/proc/{run['daemon']}/exe") == "/opt/leasehold/leasehold\n"
    assert_orphans_are_reaped(release)
    release.namespace.helm("test", release.name)


@pytest.mark.parametrize("end", ["force-delete", "SIGKILL"])
def test_a_pod_that_dies_under_load_costs_no_money(release, rabbitmq, amqp, record, end):
    sent = []
    release.apply(replicaCount=2)
    with steady_load(rabbitmq.url, release.name, sent):
        eventually("the load to arrive", lambda: len(record.lines) > 40)
        held = slow_transfer("held", seconds=15) | {"from": "a00", "to": "a01"}
        amqp.publish(release.name, held)
        (run,) = eventually("the slow transfer to start", lambda: record.of("held"))
        if end == "force-delete":
            release.namespace.kubectl("delete", "pod", run["pod"], "--force", "--grace-period=0")
        else:
            # The exit code tells nothing, as the container may end before the shell does.
            kill = ["exec", run["pod"], "--", "sh", "-c", f"kill -KILL {run['daemon']}"]
            subprocess.run([*release.namespace.kubectl_command, *kill], check=False)
        eventually("the slow transfer to start again", lambda: len(record.of("held")) == 2)
        release.wait_settled()

    assert_exact_balances(release, record, [*sent, held])
    assert {record.of(job)[0]["pod"] for job in repeated(record)} == {run["pod"]}


def test_prometheus_scrapes_every_pod_and_can_draw_the_dashboard(release, amqp, tmp_path):
    release.apply(replicaCount=2)
    with Prometheus(tmp_path, release.endpoints()) as prometheus:
        eventually("both pods to be scraped", lambda: prometheus.query("up") == [1, 1])
        amqp.publish_all(release.name, bank.transfers(50))
        done = 'sum(leasehold_jobs_total{outcome="done"})'
        eventually("the transfers to be counted", lambda: prometheus.query(done) == [50])

        dashboard = json.loads((CHART / "files" / "dashboard.json").read_text())
        for target in (t for panel in dashboard["panels"] for t in panel.get("targets", [])):
            query = re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "1m"))
            assert prometheus.query(query), query
        assert prometheus.query('ALERTS{alertname!="LeaseholdAbsent"}') == []


def test_a_live_key_reaches_the_running_pod(release):
    release.apply()
    pods, (address,) = set(release.pods()), release.endpoints()
    release.apply(config={"pool": {"concurrency": 3}})
    eventually("the pool to shrink", lambda: metric(address, "leasehold_pool_slots") == 3)
    assert set(release.pods()) == pods
    assert release.pods()[pods.pop()]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_sidecar_outlives_the_drain(release, amqp, record):
    command = ["python3", "/handlers/witness.py", "http"]
    handler = {"kind": "http", "url": "http://127.0.0.1:8080/"}
    release.apply(
        sidecar={
            "enabled": True,
            "command": ["tini", "--", *command],
            "env": release.values["env"],
        },
        config={"jobs": {"transfer": None, "call": {"queue": release.name, "handler": handler}}},
    )
    amqp.publish(release.name, {"name": "call", "seconds": 8})
    (start,) = eventually("the call to start", lambda: record.of("call"))
    release.apply(replicaCount=0)
    assert record.of("call") == [start, start | {"event": "finish"}]
    assert amqp.depth(release.name) == amqp.delayed(release.name) == 0


def test_a_schedule_enqueues_its_payload_as_written(release, record):
    name = "costs $(LEASEHOLD_CONFIG) $$5"
    schedule = {"schedule": "0 0 29 2 *", "job": "transfer", "payload": slow_transfer(name, 0)}
    release.apply(schedules={"leap": schedule})
    release.namespace.kubectl(
        "create", "job", "leap", f"--from=cronjob/{release.name}-leasehold-leap"
    )
    release.namespace.kubectl("wait", "job/leap", "--for=condition=complete", "--timeout=120s")
    eventually("the scheduled job to run", lambda: record.of(name))


def test_helm_test_tells_a_working_release_from_a_broken_one(release):
    release.apply()
    release.namespace.helm("test", release.name)
    release.apply(replicaCount=0, secrets={"redisPassword": {"key": "token"}})
    with pytest.raises(AssertionError, match="Failed"):
        release.namespace.helm("test", release.name)


def test_the_console_answers_through_a_port_forward(release):
    token = {"consoleToken": {"name": "bank-servers"}}
    release.apply(console={"enabled": True}, secrets=token)
    port = free_port()
    forward = [*release.namespace.kubectl_command, "port-forward", release.deployment]
    with subprocess.Popen([*forward, f"{port}:9465"]) as process:
        try:
            eventually("the port to be forwarded", lambda: is_listening(port))
            url = f"http://127.0.0.1:{port}/api/status"
            with urlopen(Request(url, headers={"Authorization": "Bearer sesame"})) as response:
                assert release.name in response.read().decode()
            with pytest.raises(HTTPError, match="401"):
                urlopen(url)
        finally:
            process.terminate()


def test_the_image_reaps_orphans(release):
    release.apply()
    assert_orphans_are_reaped(release)


def test_the_api_server_accepts_the_optional_resources(namespace):
    """All but the custom resources, whose definitions a cluster need not have."""
    switches = "autoscaling.enabled=true,keda.enabled=false"
    switches += ",serviceMonitor.enabled=false,prometheusRule.enabled=false"
    values = ["--values", str(EXAMPLES / "production.yaml"), "--set", switches]
    manifests = namespace.helm("template", "all", str(CHART), "--skip-tests", *values)
    apply = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    assert "horizontalpodautoscaler" in namespace.kubectl(*apply, stdin=manifests)
