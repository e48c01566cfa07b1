"""`run_at` and `expires`."""

import datetime
import time

from rig import Rig, wait_for, wait_for_count


def timed(rig: Rig, **settings):
    times = {"run_at": "${payload.at}", "expires": "${payload.until}"}
    return rig.start(rig.config(jobs={"work": rig.job(**times | settings)}))


def test_jobs_that_are_not_due_wait_in_the_broker_and_hold_up_no_other(rig: Rig):
    daemon = timed(rig, write=["one key"])
    in_a_year = time.time() + 365 * 24 * 3600
    rig.amqp.publish_all(rig.queue, [{"at": in_a_year}] * 1000)
    soon = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=9)))
    soon += datetime.timedelta(seconds=2)
    rig.publish({"name": "soon", "at": soon.isoformat()})
    rig.amqp.publish_all(
        rig.queue, [{"name": "now"}, {"name": "now", "at": None}, {"name": "now", "at": 1}]
    )

    daemon.wait_settled("done", 4)

    [run] = rig.handler.started("soon")
    assert run.started >= soon.timestamp() and run.attempt == 1
    wait_for_count("delayed jobs", lambda: rig.amqp.delayed(rig.queue), 1000)
    assert len(rig.handler.started()) == 4


def test_an_expired_job_is_a_dead_letter_and_does_not_run(rig: Rig):
    timed(rig)
    now = time.time()
    rig.publish({"until": now - 1})
    rig.publish({"until": "1m"}, timestamp=int(now) - 61)
    rig.publish({"at": now + 3600, "until": now + 0.5})
    rig.publish({"name": "in time", "until": "1m"})

    letters = rig.amqp.take(rig.dead_queue, 3)

    assert {letter.headers["leasehold-reason"] for letter in letters} == {"expired"}
    assert [run.name for run in rig.handler.wait_finished()] == ["in time"]


def test_a_job_expires_while_it_waits_for_its_key_but_not_while_it_runs(rig: Rig):
    daemon = timed(rig, write=["one key"])
    until = time.time() + 3
    rig.publish({"gate": "first", "until": until, "add": 1})
    rig.handler.wait_started()
    rig.publish({"until": until, "add": 1})
    rig.publish({"add": 1})

    wait_for("the time to pass", lambda: time.time() > until)
    rig.handler.open("first")

    assert rig.amqp.take(rig.dead_queue)[0].headers["leasehold-reason"] == "expired"
    daemon.wait_settled("done", 2)
    assert rig.state("one key") == 2


def test_retries_and_deferrals_do_not_move_a_duration_but_a_replay_does(rig: Rig):
    daemon = timed(rig, expires="2s", retry={"attempts": 1000})
    rig.publish({"fail": 1000, "after": "200ms"})
    rig.publish({"name": "defers", "reply": {"outcome": "defer", "after": "200ms"}})
    daemon.wait_settled("dead", 2)
    runs = len(rig.handler.started("defers"))

    rig.cli("dead", "replay", rig.queue, "--reason", "expired")

    daemon.wait_settled("dead", 4)
    assert len(rig.handler.started("defers")) > runs >= 1


def test_a_copy_of_a_job_that_is_done_is_a_duplicate_even_once_it_has_expired(rig: Rig):
    daemon = timed(rig, id="${payload.id}")
    rig.publish({"id": 1})
    daemon.wait_settled("done")

    rig.publish({"id": 1, "until": 1})

    daemon.wait_settled("duplicate")


def test_a_time_that_cannot_be_read_names_its_template(rig: Rig):
    timed(rig)
    rig.publish({"at": "2031-05-17T09:00:00"})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert "${payload.at}" in letter.headers["leasehold-error"]
    assert "offset" in letter.headers["leasehold-error"]


def test_milliseconds_and_a_short_offset_are_read(rig: Rig):
    daemon, now = timed(rig), int(time.time() * 1000)
    rig.publish({"at": "2131-05-17T09:00:00+0000"})
    rig.publish({"at": now + 3_600_000})
    rig.publish({"at": now})
    rig.publish({"until": "1m"}, timestamp=now - 3_600_000)

    daemon.wait_settled("deferred", 2)
    daemon.wait_settled("done")
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "expired"


def test_try_says_what_a_daemon_would_do_about_the_time(rig: Rig):
    rig.config(jobs={"work": rig.job(run_at="${payload.at}", expires="${payload.until}")})
    assert "until 2131-05-17" in rig.cli("try", "work", '{"at": "2131-05-17T09:30:00Z"}').stderr
    assert "expired at" in rig.cli("try", "work", '{"until": 1}', expect=2).stderr


def test_a_constant_that_is_no_time_is_refused_at_the_start(rig: Rig):
    for key, value in [
        ("expires", "30"),
        ("expires", "soon"),
        ("run_at", "5m"),
        ("run_at", "${payload[*]}"),
    ]:
        config = rig.config(jobs={"work": rig.job(**{key: value})})
        assert f"jobs.work.{key}" in rig.cli("check", config=config, expect=2).stderr


def test_a_job_does_not_wait_for_a_retry_past_its_expiry(rig: Rig):
    daemon = timed(rig, expires="3s")
    rig.publish({"fail": 1, "after": "1h"})
    rig.publish({"reply": {"outcome": "defer", "after": "1h"}})

    daemon.wait_settled("dead", 2)

    assert len(rig.cli_json("dead", "list", rig.queue, "--reason", "expired", "--json")) == 2
