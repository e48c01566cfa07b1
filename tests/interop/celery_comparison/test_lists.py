"""Nothing in Celery's own lists is left out, and each declared difference is in the manual."""

import re
import sys
from importlib import import_module

import pytest
from celery.app.defaults import DEFAULTS
from celery.worker.control import Panel

from celery_comparison.differences import DIFFERENCES
from celery_comparison.probes.settings import OF_PRODUCERS
from celery_comparison.scenarios import PROBES
from celery_comparison.workers import APP, install_app
from rig import ROOT

SETTINGS = {name for name in DEFAULTS if name.startswith(("worker_", "task_"))}
# Values for the settings that cannot be changed by negating them or adding one.
OTHER_VALUES = {
    "task_default_queue_type": "quorum",
    "task_default_rate_limit": "1/s",
    "worker_agent": "celery.bootsteps:StartStopStep",
    "worker_autoscaler": "celery.worker.autoscale.Autoscaler",
    "worker_consumer": "celery.worker.consumer.Consumer",
    "worker_pool": "threads",
    "worker_pool_start_method": "spawn",
    "worker_state_db": "state",
    "worker_timer": "celery.utils.timer2:Timer",
}


@pytest.fixture
def advised(monkeypatch):
    """The settings of this Celery that `leasehold init` names if an app changes them."""
    monkeypatch.syspath_prepend(ROOT / "python")
    return set(import_module("leasehold.celery._settings").ADVICE) & set(DEFAULTS)


def probed(kind):
    """The words after `kind` in the names of probes, such as `ping` in "command ping"."""
    return {word for probe in PROBES for word in probe.partition(f": {kind} ")[2].split()}


def changed(setting):
    if setting in OTHER_VALUES:
        return OTHER_VALUES[setting]
    default = DEFAULTS[setting]
    return not default if isinstance(default, bool) else (default or 0) + 1


def named_by_init(project, settings):
    install_app(project, settings)
    arguments = "init", "--celery", APP, "--python", sys.executable
    said = project.rig.cli(*arguments, config=project.file, env=project.env).stderr
    return set(re.findall(r"\w+", said))


def test_each_command_has_a_probe():
    assert set(Panel.data) - probed("command") == set()


def test_each_setting_is_probed_or_a_producers_or_named_by_init(advised):
    assert SETTINGS - probed("setting") - OF_PRODUCERS - advised == set()


def test_init_names_each_setting_that_it_has_advice_for(project, advised):
    assert advised - named_by_init(project, {name: changed(name) for name in advised}) == set()


def test_init_names_no_setting_that_is_left_alone(project, advised):
    assert advised & named_by_init(project, {}) == set()


def test_each_difference_is_of_a_probe_and_has_its_row_in_the_manual():
    manual = (ROOT / "docs/celery.md").read_text()
    table = manual.partition("\n## What differs\n")[2].partition("\n## ")[0]
    rows = set(re.findall(r"^\| (.+?) \|", table, re.MULTILINE))

    assert set(DIFFERENCES) - set(PROBES) == set()
    assert {difference.row for difference in DIFFERENCES.values()} - rows == set()
