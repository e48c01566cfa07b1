"""The alert rules, the dashboard and docs/metrics.md, against promtool and a live daemon."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from chart import BASE, CHART, render
from prometheus_client.parser import text_string_to_metric_families

from rig import ROOT, free_port

ALERTS = CHART / "files" / "alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml")
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
PANEL_QUERIES = [t["expr"] for panel in DASHBOARD["panels"] for t in panel.get("targets", [])]
VARIABLE_QUERIES = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
SELECTOR = re.compile(r"\b((?:leasehold|process)_\w+)(?:\{(.*?)\})?")
ADDED_BY_PROMETHEUS = {"namespace", "job", "instance"}


def promtool(*arguments, stdin=""):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def check_rules(folder, groups):
    path = folder / "rules.yaml"
    path.write_text(yaml.safe_dump({"groups": groups}))
    promtool("check", "rules", path)


@pytest.fixture
def exposition(rig):
    """/metrics of a daemon that has run nothing: an alert needs a counter to start at zero."""
    config = rig.config(
        queues={rig.queue: {"ordered": True}},
        databases={"main": {"url": f"postgres://127.0.0.1:{free_port()}"}},
        jobs={"work": rig.job(write=["k"], id="${payload}", database="main")},
    )
    return rig.start(config, ready=False).get("/metrics")[1]


def test_promtool_finds_nothing_wrong_with_the_metrics(exposition):
    promtool("check", "metrics", stdin=exposition)


def test_every_series_that_the_dashboard_and_the_alerts_name_exists(exposition):
    samples = [s for family in text_string_to_metric_families(exposition) for s in family.samples]
    for query in [*PANEL_QUERIES, *VARIABLE_QUERIES, *(rule["expr"] for rule in RULES)]:
        labels = set(ADDED_BY_PROMETHEUS)
        for name, matchers in SELECTOR.findall(query):
            series = [sample.labels for sample in samples if sample.name == name]
            assert series, f"there is no {name}: {query}"
            labels.update(*series)
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                if label not in ADDED_BY_PROMETHEUS:
                    known = {each[label] for each in series}
                    assert values[0] == "$" or set(values.split("|")) <= known, query
        for grouping in re.findall(r"\bby \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query


def test_the_manual_lists_exactly_the_metrics_and_alerts_there_are(exposition):
    manual = (ROOT / "docs" / "metrics.md").read_text()
    served = re.findall(r"^# TYPE (leasehold_\w+)", exposition, re.MULTILINE)
    assert set(re.findall(r"^\| `(leasehold_\w+)", manual, re.MULTILINE)) == set(served)
    assert re.findall(r"^\| `(Leasehold\w+)", manual, re.MULTILINE) == [r["alert"] for r in RULES]


def test_every_query_of_the_dashboard_parses(tmp_path):
    queries = (query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES)
    rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
    check_rules(tmp_path, [{"name": "dashboard", "rules": rules}])


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", ALERT_TESTS)


def test_every_alert_is_seen_firing_in_a_test():
    assert set(re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text())) == {
        rule["alert"] for rule in RULES
    }


def test_the_charts_alerts_watch_their_own_release_only(tmp_path):
    values = {"prometheusRule": {"enabled": True, "disabledAlerts": ["LeaseholdQueuePaused"]}}
    groups = render(BASE | values).one("PrometheusRule")["spec"]["groups"]
    check_rules(tmp_path, groups)
    rules = groups[0]["rules"]
    assert {r["alert"] for r in RULES} - {r["alert"] for r in rules} == {"LeaseholdQueuePaused"}
    for rule in rules:
        for _, matchers in SELECTOR.findall(rule["expr"]):
            assert matchers.startswith('namespace="shop",job="bank-leasehold"')


def test_the_chart_ships_the_dashboard_unchanged():
    maps = render(BASE | {"dashboard": {"enabled": True}}).all("ConfigMap")
    (shipped,) = (each for each in maps if "grafana_dashboard" in each["metadata"]["labels"])
    assert json.loads(shipped["data"]["leasehold.json"]) == DASHBOARD
