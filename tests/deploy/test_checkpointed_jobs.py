"""`checkpointedJobs` keeps the timeouts of the jobs that it names out of the drain."""

import pytest
from chart import JOB, helm, refusal, render

from rig.rig import merged

JOBS = {"export": JOB | {"timeout": "45m"}, "mail": JOB | {"queue": "mail", "timeout": "1m"}}
UNNAMED = {"config": {"jobs": JOBS}}
NAMED = UNNAMED | {"checkpointedJobs": ["export"]}


def with_config(values, **config):
    return merged(values, {"config": config})


def with_export(**keys):
    return with_config(NAMED, jobs={"export": keys})


def with_default_timeout(timeout):
    return with_config(with_export(timeout=None), defaults={"timeout": timeout})


def notes(values):
    done = helm("install", "--dry-run=client", "bank", values=values)
    assert done.returncode == 0, done.stderr
    return done.stdout.split("NOTES:")[1]


DRAINS = {
    "not named": (UNNAMED, 2700),
    "values from before the list": (UNNAMED | {"checkpointedJobs": None}, 2700),
    "named": (NAMED, 60),
    "timeout from defaults": (with_default_timeout("2h"), 60),
    "an id and no keys": (with_export(write=None, id="${payload.id}"), 60),
    "only read keys": (with_export(write=None, read="fees"), 60),
    "replaced default": (
        with_config(with_export(commit="each"), defaults={"commit": "grouped"}),
        60,
    ),
    "beside a quick job": (with_config(NAMED, jobs={"mail": {"timeout": "1s"}}), 25),
    "all named": (UNNAMED | {"checkpointedJobs": list(JOBS)}, 25),
    "drain is set": (with_config(NAMED, shutdown={"drain": "7s"}), 7),
}


@pytest.mark.parametrize(("values", "seconds"), DRAINS.values(), ids=list(DRAINS))
def test_the_drain_and_the_grace_period_leave_out_a_named_jobs_timeout(values, seconds):
    rendered = render(values)
    assert rendered.config["shutdown"]["drain"] == f"{seconds}s"
    assert rendered.worker["spec"]["terminationGracePeriodSeconds"] == seconds + 10


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (NAMED, with_export(timeout="3h")),
        (NAMED, with_export(timeout="1s")),
        (with_default_timeout("1h"), with_default_timeout("2h")),
    ],
)
def test_a_named_jobs_new_timeout_reaches_the_pods_and_does_not_replace_them(before, after):
    before, after = render(before), render(after)
    assert after.config != before.config
    assert after.worker == before.worker


OWN_FILE = {"configFile": "/app/leasehold.toml", "config": {"shutdown": {"drain": "1m"}}}
TYPO = {"checkpointedJobs": ["exprot"]}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (UNNAMED | TYPO, 'no job "exprot"; it has export, mail'),
        (with_config(UNNAMED, shutdown={"drain": "1m"}) | TYPO, 'no job "exprot"'),
        (with_export(batch={}), '"export" cannot save a checkpoint, as it has `batch`'),
        (with_config(NAMED, defaults={"batch": {"size": 5}}), "it has `batch`"),
        (with_export(commit="grouped"), "it has `commit: grouped`"),
        (with_export(locking="optimistic"), "it has `locking: optimistic`"),
        (with_config(NAMED, defaults={"commit": "grouped"}), "it has `commit: grouped`"),
        (with_export(write=[]), "neither an `id` nor keys"),
        (with_export(timeout="45"), "is not a duration"),
        (OWN_FILE | {"checkpointedJobs": ["export"]}, "remove this value, and set config.shutdown"),
        (UNNAMED | {"checkpointedJobs": "export"}, "checkpointedJobs"),
    ],
)
def test_a_list_that_cannot_work_is_refused_with_advice(values, advice):
    assert advice in refusal(values)


@pytest.mark.parametrize(
    ("values", "jobs"),
    [
        (UNNAMED, "export"),
        (with_config(UNNAMED, jobs={"mail": {"timeout": "45m"}}), "export, mail"),
        (with_config(NAMED, jobs={"mail": {"timeout": "301s"}}), "mail"),
    ],
)
def test_the_notes_name_the_jobs_that_make_the_drain_long(values, jobs):
    text = notes(values)
    assert f"the timeout of {jobs}, and" in text
    assert "name it in checkpointedJobs" in text


@pytest.mark.parametrize(
    "values",
    [
        with_config(NAMED, jobs={"mail": {"timeout": None}}),
        with_config(UNNAMED, shutdown={"drain": "1h"}),
    ],
)
def test_the_notes_give_no_advice_on_a_drain_of_five_minutes_or_one_that_is_set(values):
    assert "checkpointedJobs" not in notes(values)


def test_the_notes_say_when_a_drain_that_is_set_overrides_the_list():
    text = notes(with_config(NAMED, shutdown={"drain": "45m"}))
    assert "checkpointedJobs has no effect. Remove the drain, and it becomes 60s." in text
