"""`[schedules]`, and what `check` refuses of composed jobs. Daylight saving has Rust tests."""

import os
import re
import time
from datetime import UTC, datetime

import pytest

from rig import Redis, holds_for, wait_for
from rig.clocks import faketime_environment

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
    assert rig.redis.zscore(f"{{{rig.namespace}}}:expiries", key) > time.time() * 1000

    # The second time, as if a replica had died between publishing the job and saying so.
    for outcome in ("done", "duplicate"):
        daemon.kill()
        rig.redis.hdel(key, "fired", "last")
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


def test_a_schedule_that_has_expired_starts_anew_though_its_key_is_still_there(rig):
    rig.start(configure(rig, cron="0 0 1 1 *")).stop()
    key, expiries = schedule_key(rig), f"{{{rig.namespace}}}:expiries"
    rig.redis.hset(key, "after", 0)
    rig.redis.zadd(expiries, {key: time.time() * 1000 - 1000})

    rig.start()

    wait_for("a new start", lambda: int(rig.redis.hget(key, "after") or 0) > 0)
    assert not rig.redis.hexists(key, "claimed")


class RedisWithClock(Redis):
    """A Redis whose clock can be set, through libfaketime."""

    def set_clock(self, seconds_ahead):
        (self.folder / "next").write_text(f"{seconds_ahead:+}\n")
        (self.folder / "next").replace(self.folder / "clock")

    def environment(self):
        self.set_clock(0)
        clock = {"FAKETIME_TIMESTAMP_FILE": str(self.folder / "clock"), "FAKETIME_NO_CACHE": "1"}
        return os.environ | faketime_environment() | clock


@pytest.fixture
def clock(rig, redis_kind):
    server = rig.run_server(RedisWithClock(rig.folder / "redis"))
    rig.redis_url, rig.redis = server.url, server.client()
    return server


def published(daemon):
    """The times that the daemon has published, in Unix seconds."""
    ids = [line["id"] for line in daemon.logs("enqueued by its schedule")]
    return [int(datetime.fromisoformat(id.removeprefix("tick-")).timestamp()) for id in ids]


def test_a_schedule_goes_on_after_the_clock_has_jumped_and_no_time_fires_twice(rig, clock):
    daemon = rig.start(configure(rig))

    def set_clock_and_wait_for_a_later_time(ahead):
        clock.set_clock(ahead)
        now = time.time() + ahead
        wait_for("a new time", lambda: any(now < it < now + 60 for it in published(daemon)), 15)

    set_clock_and_wait_for_a_later_time(0)
    set_clock_and_wait_for_a_later_time(3600)
    set_clock_and_wait_for_a_later_time(0)

    # The clock comes to the times that have fired early, and passes them.
    early = [it for it in published(daemon) if it > time.time() + 60]
    clock.set_clock(int(min(early) - time.time()) - 1)
    wait_for("a time after those", lambda: max(published(daemon)) > max(early))
    # It goes back over times that have fired.
    highest = max(published(daemon))
    clock.set_clock(int(min(early) - time.time()))
    wait_for("a time after those", lambda: max(published(daemon)) > highest)

    times = published(daemon)
    assert len(set(times)) == len(times)
    daemon.wait_settled("done", len(times))


def test_a_time_that_a_jump_has_passed_over_still_fires(rig, clock):
    hour = int(time.time()) // 3600 * 3600 + 3600

    def start_at(moment):
        clock.set_clock(int(moment - time.time()))
        return rig.start(configure(rig, cron="0 * * * *"))

    daemon = start_at(hour - 60)
    schedule_key(rig)
    for moment, fires in ((hour + 3660, hour + 3600), (hour + 60, hour), (hour + 3660, None)):
        daemon.stop()
        daemon = start_at(moment)
        if fires:
            assert wait_for("a time", lambda daemon=daemon: published(daemon), 10) == [fires]
    holds_for("the early time not to fire again", lambda: not published(daemon), 1)


def test_a_schedule_that_format_1_has_left_after_a_jump_goes_on(rig):
    rig.start(configure(rig)).stop()
    key, ahead = schedule_key(rig), int(time.time()) + 3600
    rig.redis.delete(key)
    rig.redis.hset(key, mapping=dict.fromkeys(("after", "last", "claimed", "until"), ahead))

    rig.start().wait_log("enqueued by its schedule")

    assert rig.redis.hget(key, "fired").endswith(f" {ahead}-{ahead}")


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
        queues={rig.queue: {"prefetch": 100}},
        schedules={"tick": TICK | schedule},
    )
    checked = rig.cli("check", config=config, expect=None)
    assert checked.returncode != 0
    assert error in checked.stderr
