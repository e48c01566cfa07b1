"""KEDA's triggers: which queues they count, and how many pods they ask for."""

import re
import subprocess

import pytest
import yaml
from chart import BASE, JOB, helm, refusal, render

from rig.rig import merged

PROMETHEUS = "http://prometheus.monitoring:9090"
JOBS = {"work": JOB, "mail": JOB | {"queue": "mail.eu"}, "report": JOB | {"queue": "reports"}}
OWN_FILE = {"configFile": "/app/leasehold.toml", "config": {"shutdown": {"drain": "1m"}}}


def process(**keys):
    return {"kind": "process", "command": ["cat"], **keys}


def one_job(**keys):
    return {"jobs": {"work": {"queue": "bank", **keys}}}


WIDE = JOB | {"handler": process(in_flight=200)}
DEFAULT_POOLS = {
    "nothing asked": ({"jobs": JOBS}, 64),
    "little asked": (one_job(handler=process(processes=4)), 64),
    "processes": (one_job(handler=process(processes=70)), 70),
    "product": (one_job(handler=process(processes=3, in_flight=50)), 150),
    "lower concurrency": (one_job(handler=process(in_flight=200), concurrency=90), 90),
    "higher concurrency": (one_job(handler=process(), concurrency=900), 64),
    "exec": (one_job(handler=JOB["handler"], concurrency=300), 300),
    "named": (one_job(handler="app") | {"handlers": {"app": process(in_flight=120)}}, 120),
    "defaults": (
        one_job()
        | {"defaults": {"handler": "app", "concurrency": 110}}
        | {"handlers": {"app": process(in_flight=120)}},
        110,
    ),
    "replaced default": (
        one_job(handler=process(processes=80)) | {"defaults": {"handler": process(in_flight=500)}},
        80,
    ),
    "most, not sum": ({"jobs": {"a": WIDE, "b": JOB | {"queue": "b", "concurrency": 100}}}, 200),
    "beyond any pool": (one_job(handler=process(processes=2, in_flight=30_000)), 30_000),
}


def on_jobs(base=None, /, **keda):
    keda = {"enabled": True, "managementUrl": {"name": "mq"}} | keda
    return (base or {"config": {"jobs": JOBS}}) | {"keda": keda}


def on_slots(base=None, /, **keda):
    return merged(on_jobs(base, **keda), {"keda": {"prometheus": {"address": PROMETHEUS}}})


def triggers(values, kind):
    every = render(values).one("ScaledObject")["spec"]["triggers"]
    assert all(isinstance(value, str) for each in every for value in each["metadata"].values())
    return [each for each in every if each["type"] == kind]


def settings(values, kind, key):
    return [each["metadata"][key] for each in triggers(values, kind)]


def with_overflow(queue):
    return {queue, *(f"{queue}.delay.overflow.{n}" for n in range(33))}


def test_the_unacked_jobs_of_every_queue_are_counted():
    watched = [each["metadata"] for each in triggers(on_jobs(), "rabbitmq")]
    assert len(watched) == len(JOBS)
    assert {(m["protocol"], m["excludeUnacknowledged"]) for m in watched} == {("http", "false")}
    assert {(m["useRegex"], m["operation"]) for m in watched} == {("true", "sum")}


@pytest.mark.parametrize(
    ("values", "has_sequencer"),
    [
        (on_jobs(BASE), False),
        (on_jobs(merged(BASE, {"config": {"queues": {"bank": {"ordered": True}}}})), True),
        (
            on_jobs({"config": {"jobs": {"a": JOB | {"debounce": {"key": "a", "quiet": "1s"}}}}}),
            True,
        ),
        (on_jobs(OWN_FILE, queues=["bank"]), True),
    ],
)
def test_jobs_that_are_set_aside_are_counted_but_not_the_delayed_or_parked(values, has_sequencer):
    plain = with_overflow("bank")
    sequenced = with_overflow("bank.ordered") | {"bank.waiting"}
    others = {"bank.dead", "bank.parked", "bank.delay.3", "bank.ordered.delay.3"}
    others |= with_overflow("bank2") | with_overflow("my.bank")
    [pattern] = settings(values, "rabbitmq", "queueName")
    counted = {name for name in plain | sequenced | others if re.search(pattern, name)}
    assert counted == (plain | sequenced if has_sequencer else plain)


def test_a_queue_may_have_its_own_number_of_jobs():
    assert settings(on_jobs(), "rabbitmq", "value") == ["64"] * 3
    values = on_jobs(jobsPerReplica=10, queueTargets={"mail.eu": 2_000_000})
    assert settings(values, "rabbitmq", "value") == ["2000000", "10", "10"]
    assert triggers(values, "prometheus") == []


def test_values_that_an_upgrade_reuses_need_none_of_the_newer_keys():
    values = on_jobs(queueTargets=None, prometheus=None)
    assert settings(values, "rabbitmq", "value") == ["64"] * 3


@pytest.mark.parametrize(("config", "size"), DEFAULT_POOLS.values(), ids=list(DEFAULT_POOLS))
def test_both_targets_are_the_daemons_default_pool(config, size, tmp_path):
    base = {"config": config}
    assert render(base).config_as_read(tmp_path)["pool"]["concurrency"] == size
    assert settings(on_slots(base), "prometheus", "threshold")[0] == str(size)
    assert max(map(int, settings(on_jobs(base), "rabbitmq", "value"))) == size


def test_a_job_that_enlarges_the_pool_moves_only_its_own_queues_target_for_jobs():
    base = {"config": {"jobs": {"a": WIDE, "b": JOB | {"queue": "mail"}}}}
    assert settings(on_jobs(base), "rabbitmq", "value") == ["200", "64"]
    assert settings(on_jobs(base, jobsPerReplica=10), "rabbitmq", "value") == ["10", "10"]


def test_a_queue_that_cannot_fill_an_enlarged_pool_also_asks_for_pods_by_its_own_slots():
    base = {"config": {"jobs": {"a": WIDE, "b": JOB | {"queue": "mail"}}}}
    assert settings(on_slots(base), "prometheus", "threshold") == ["200", "64"]
    assert 'queue=~"mail"' in settings(on_slots(base), "prometheus", "query")[1]


def test_a_pool_that_the_user_has_sized_leaves_the_target_for_jobs_at_64():
    sized = {"config": {"jobs": {"work": WIDE}, "pool": {"concurrency": 20}}}
    assert settings(on_jobs(sized), "rabbitmq", "value") == ["64"]
    assert settings(on_jobs(OWN_FILE, queues=["a"]), "rabbitmq", "value") == ["64"]


def test_the_target_for_slots_is_the_size_of_the_pool():
    pool = on_slots({"config": {"jobs": {"work": WIDE}, "pool": {"concurrency": 20}}})
    assert settings(pool, "prometheus", "threshold") == ["20"]
    spare = merged(pool, {"keda": {"prometheus": {"slotsPerReplica": 16}}})
    assert settings(spare, "prometheus", "threshold") == ["16"]


def test_no_sum_is_left_when_every_queue_has_its_own_target():
    values = on_slots(OWN_FILE, queues=["a", "b"], queueTargets={"a": 2, "b": 3})
    assert settings(values, "prometheus", "threshold") == ["2", "3"]


def test_with_slots_a_backlog_in_rabbitmq_wakes_one_pod_and_no_more():
    values = on_slots(minReplicas=0, queueTargets={"reports": 4})
    watched = [each["metadata"] for each in triggers(values, "rabbitmq")]
    assert len(watched) == len(JOBS)
    for metadata in watched:
        # KEDA keeps a target in thousandths, as a 64-bit number.
        assert 10**10 < int(metadata["value"]) < 2**63 // 1000
        assert "activationValue" not in metadata


@pytest.mark.parametrize(("replicas", "ignored"), [(0, "true"), (1, "false")])
def test_missing_series_are_an_error_unless_the_fleet_may_be_at_zero(replicas, ignored):
    assert settings(on_slots(minReplicas=replicas), "prometheus", "ignoreNullValues") == [ignored]


def test_every_trigger_on_slots_has_the_login_for_prometheus():
    login = {"name": "metrics", "kind": "ClusterTriggerAuthentication"}
    prometheus = {"authenticationRef": login, "metadata": {"authModes": "bearer"}}
    values = on_slots(prometheus=prometheus, queueTargets={"reports": 4})
    shared, own = triggers(values, "prometheus")
    for each in (shared, own):
        assert each["authenticationRef"] == login
        assert each["metadata"]["authModes"] == "bearer"
        assert each["metadata"]["serverAddress"] == PROMETHEUS
    assert "authenticationRef" not in triggers(on_slots(), "prometheus")[0]


def test_the_queries_add_up_the_slots_that_this_release_could_use(tmp_path):
    values = on_slots(queueTargets={"reports": 4})
    assert settings(values, "prometheus", "threshold") == ["64", "4"]
    shared, own = settings(values, "prometheus", "query")

    def gauge(queue, jobs, *by_pod, namespace="shop", job="bank-leasehold"):
        labels = f'namespace="{namespace}",job="{job}",queue="{queue}",jobs="{jobs}"'
        return [
            {"series": f'leasehold_usable_slots{{{labels},instance="{pod}"}}', "values": str(slots)}
            for pod, slots in enumerate(by_pod)
        ]

    def case(series, expected):
        checks = [
            {"expr": query, "exp_samples": [{"labels": "{}", "value": n} for n in results]}
            for query, results in zip((shared, own), expected, strict=True)
        ]
        return {"interval": "1m", "input_series": series, "promql_expr_test": checks}

    foreign = [
        *gauge("bank", "held", 9000, namespace="other"),
        *gauge("bank", "ready", 9000, job="other"),
        *gauge("mail-eu", "held", 9000),
    ]
    fleet = [
        *gauge("bank", "held", 1, 2),
        *gauge("bank", "ready", 10, 30),
        *gauge("mail.eu", "held", 100, 200),
        *gauge("mail.eu", "ready", 2000, 0),
        *gauge("reports", "held", 4, 4),
        *gauge("reports", "ready", 7, 5),
    ]
    cases = [
        case(fleet + foreign, ([1 + 2 + 30 + 100 + 200 + 2000], [4 + 4 + 7])),
        case(gauge("bank", "held", 1, 2) + gauge("reports", "ready", 0, 0), ([3], [0])),
        case(foreign, ([], [])),
    ]
    path = tmp_path / "queries.yaml"
    path.write_text(yaml.safe_dump({"tests": cases}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("scraped", [False, True])
def test_scaling_on_slots_without_the_service_monitor_is_warned_of(scraped):
    values = on_slots() | {"serviceMonitor": {"enabled": scraped}}
    done = helm("install", "--dry-run=client", "bank", values=values)
    assert done.returncode == 0, done.stderr
    assert ("WARNING: set serviceMonitor.enabled" in done.stdout) != scraped


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (on_jobs(queueTargets={"bnak": 4}), 'no queue "bnak"'),
        (on_jobs(OWN_FILE, queues=["a"], queueTargets={"b": 4}), 'no queue "b"'),
        (on_jobs(queueTargets={"bank": 0}), "queueTargets"),
        (on_jobs(prometheus={"address": "prometheus:9090"}), "address"),
        (on_jobs(prometheus={"slotsPerReplica": 8}), "keda.prometheus.address"),
        (on_slots(OWN_FILE, queues=["a"]), "keda.prometheus.slotsPerReplica"),
        (on_slots(prometheus={"authenticationRef": {"kind": "TriggerAuthentication"}}), "name"),
        (on_slots(prometheus={"metadata": {"threshold": "1"}}), "threshold"),
    ],
)
def test_values_that_cannot_work_are_refused_with_advice(values, advice):
    assert advice in refusal(values)


def with_database(section=None, secrets=None, **keda):
    config = {"jobs": JOBS, "databases": {"main": section or {"url": "postgres://db/shop"}}}
    base = {"config": config, "secrets": {"databases": {"main": secrets} if secrets else {}}}
    return on_jobs(base, **{"minReplicas": 0, **keda})


@pytest.mark.parametrize(
    ("values", "secret"),
    [
        (with_database(secrets={"url": {"name": "db", "key": "uri"}}), ("db", "uri")),
        (with_database(outboxes={"main": {"name": "for-keda"}}), ("for-keda", "url")),
        (
            on_jobs(OWN_FILE, queues=["a"], minReplicas=0, outboxes={"x": {"name": "s"}}),
            ("s", "url"),
        ),
    ],
)
def test_a_row_in_an_outbox_wakes_one_pod(values, secret, database):
    [trigger] = triggers(values, "postgresql")
    [login] = [
        each["spec"]["secretTargetRef"]
        for each in render(values).all("TriggerAuthentication")
        if each["metadata"]["name"] == trigger["authenticationRef"]["name"]
    ]
    assert login == [{"parameter": "connection", "name": secret[0], "key": secret[1]}]

    assert database.value(trigger["metadata"]["query"]) == 0
    database.sql("SELECT leasehold.enqueue('ship', '1') FROM generate_series(1, 500)")
    assert (
        str(database.value(trigger["metadata"]["query"])) == trigger["metadata"]["targetQueryValue"]
    )


def test_a_fleet_that_can_sleep_must_be_told_of_each_outbox():
    apart = {"url": {"name": "db"}, "password": {"name": "db"}}
    for values in (with_database(), with_database(secrets=apart)):
        assert "keda.outboxes.main: " in refusal(values)
    assert triggers(with_database(outboxes={"main": False}), "postgresql") == []
    assert triggers(with_database(minReplicas=1), "postgresql") == []
