"""`[schedules]`, and what `check` refuses of composed jobs. Daylight saving has Rust tests."""

import re
from datetime import UTC, datetime

import pytest

from rig import wait_for

TICK = {"cron": "* * * * * *", "job": "work", "payload": {"add": 1, "Key": "ticks"}}


def configure(rig, **schedule):
    job = rig.job(id="${payload.Key}", write="${payload.Key}", lease="1s")
    return rig.config(jobs={"work": job}, schedules={"tick": TICK | schedule})


def schedule_key(rig):
    return wait_for("the schedule", lambda: rig.redis.keys(f"{{{rig.namespace}}}:schedule:*"))[0]


def test_each_time_fires_once_for_the_fleet(rig):
    config = configure(rig)
    daemons = [rig.start(config) for _ in range(3)]
    rig.handler.wait_finished(4)
    assert [daemon.stop() for daemon in daemons] == [0, 0, 0]

    ids = [run.job["id"] for run in rig.handler.started()]
    assert all(re.fullmatch(r"tick-\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", id) for id in ids)
    published = [line["id"] for it in daemons for line in it.logs("enqueued by its schedule")]
    assert (len(set(ids)), len(set(published))) == (rig.state("ticks"), len(published))


def test_after_downtime_only_the_latest_missed_time_runs_and_only_once(rig):
    daemon = rig.start(configure(rig, cron="0 0 1 1 *"))
    key, year = schedule_key(rig), datetime.now(UTC).year
    assert not rig.redis.hexists(key, "last")
    assert rig.redis.ttl(key) > 0

    # The second time, as if a replica had died between publishing the job and saying so.
    for outcome in ("done", "duplicate"):
        daemon.kill()
        rig.redis.hset(key, mapping={"after": 0, "until": 0})
        daemon = rig.start()
        daemon.wait_settled(outcome)
        daemon.wait_log("enqueued by its schedule")
        assert daemon.stop() == 0
    assert [run.job["id"] for run in rig.handler.started()] == [f"tick-{year}-01-01T00:00:00Z"]

    last, following = f"{year}-01-01T00:00:00+00:00", f"{year + 1}-01-01T00:00:00+00:00"
    [schedule] = rig.cli_json("status", "--json")[0]["schedules"]
    assert (schedule["last"], schedule["next"]) == (last, following)
    assert re.search(f"tick .*{re.escape(last)} +{re.escape(following)}", rig.cli("status").stdout)
    assert f"next at {following}, {year + 2}" in rig.cli("check").stdout


EXEC = {"kind": "exec", "command": ["true"], "processes": None, "in_flight": None}
CELERY = {"command": ["python3", "-m", "leasehold.celery", "app"]}


@pytest.mark.parametrize(
    ("job", "schedule", "error"),
    [
        ({"batch": {"size": 0}}, {}, "batch.size: must be from 1 to 1000"),
        ({"batch": {}, "locking": "optimistic"}, {}, "an optimistic job holds none"),
        ({"batch": {}, "commit": "grouped"}, {}, "commit together already"),
        ({"batch": {}, "handler": EXEC}, {}, 'input = "job"'),
        ({"batch": {}, "handler": CELERY}, {}, "one job at a time"),
        ({"batch": {}, "database": "main", "id": "${payload}"}, {}, "a transaction of its own"),
        ({"batch": {"size": 500}}, {}, "could never fill"),
        ({"debounce": {"quiet": "2s", "at_most": "1s"}}, {}, "at_most: must be from 2s"),
        ({"debounce": {"quiet": "2s"}, "expires": "1s"}, {}, "would expire while it waits"),
        ({"debounce": {"quiet": "2s", "key": "${payload}"}, "id": "${payload}"}, {}, "duplicate"),
        ({"on_dead": "work"}, {}, "leads back to this job"),
        ({"on_dead": "nobody"}, {}, 'on_dead: no job is named "nobody"'),
        ({"publish_to": ""}, {}, "name an exchange"),
        ({}, {"cron": "61 * * * *"}, "is not a cron pattern"),
        ({}, {"cron": "0 0 30 2 *"}, "no day has such a time"),
        ({}, {"timezone": "Europe/Pariss"}, "is not a time zone"),
        ({}, {"job": "nobody"}, 'tick.job: no job is named "nobody"'),
        ({"write": "${payload.account}"}, {}, "tick.payload: the job work could not run"),
    ],
)
def test_check_refuses_what_cannot_work(rig, job, schedule, error):
    config = rig.config(
        jobs={"work": rig.job(**job)},
        databases={"main": {"url": "postgres://127.0.0.1/unused"}},
        queues={rig.queue: {"prefetch": 100}},
        schedules={"tick": TICK | schedule},
    )
    checked = rig.cli("check", config=config, expect=None)
    assert checked.returncode != 0
    assert error in checked.stderr
