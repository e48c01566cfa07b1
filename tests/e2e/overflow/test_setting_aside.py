"""A backlog that was set aside keeps its order, is served by every replica, and is never lost."""

from signal import SIGCONT, SIGSTOP

import pytest

from backlogs import (
    BACKLOG,
    FAIR,
    KEYED,
    PER_TENANT,
    PREFETCH,
    ROOMY,
    SLOTS,
    SMALL,
    assert_each_runs_once,
    backlog,
    narrow,
    small,
    start_behind,
    wait_empty,
    wait_set_aside,
)
from rig import Handler, Rig, holds_for, wait_for
from rig.clocks import faketime_environment


def test_a_replica_that_starts_late_takes_jobs_that_were_set_aside(rig: Rig):
    config = narrow(rig, FAIR)
    first = start_behind(rig, config, backlog())

    late = rig.start(config)

    runs = rig.handler.wait_started(2 * SLOTS)
    assert [run.daemon_pid for run in runs].count(late.process.pid) == SLOTS
    rig.handler.open("go")
    assert_each_runs_once(rig, first, backlog())


def test_an_idle_replica_takes_jobs_that_another_has_set_aside(rig: Rig):
    ungated = Handler(rig.folder / "ungated")
    ungated.open("go")
    idle = rig.start(narrow(rig, FAIR, {"handler": ungated.config()}))
    # It gets one window of the backlog, and has no part in declaring the overflow queues.
    idle.signal(SIGSTOP)
    start_behind(rig, narrow(rig, FAIR), backlog())

    idle.signal(SIGCONT)

    ungated.wait_finished(BACKLOG // 2)
    assert not rig.handler.finished()


@pytest.mark.parametrize(("before", "after"), [(FAIR, {}), ({}, FAIR)], ids=["off", "on"])
def test_turning_fair_by_off_or_on_strands_nothing(rig: Rig, before, after):
    old = start_behind(rig, narrow(rig, before, PER_TENANT, **ROOMY), backlog())
    assert old.stop() == 0
    rig.handler.open("go")

    new = rig.start(narrow(rig, after))

    assert_each_runs_once(rig, new, backlog())


@pytest.mark.parametrize("was_ordered", [True, False], ids=["off", "on"])
def test_turning_order_off_or_on_strands_nothing(rig: Rig, was_ordered):
    jobs = backlog(range(150), key="hot") + backlog(range(150, 300))
    old = start_behind(rig, narrow(rig, FAIR | {"ordered": was_ordered}, KEYED), jobs)
    if was_ordered:
        wait_set_aside(rig, f"{rig.queue}.ordered")
    assert old.stop() == 0
    rig.handler.open("go")

    new = rig.start(narrow(rig, FAIR | {"ordered": not was_ordered}, KEYED))

    assert_each_runs_once(rig, new, jobs)


@pytest.mark.parametrize("commit", ["each", "grouped"])
def test_the_jobs_of_a_key_keep_their_order_and_later_ones_do_not_pass(rig: Rig, commit):
    config = narrow(rig, job=KEYED | {"commit": commit})
    daemon = start_behind(rig, config, backlog(key="hot", add=1))

    rig.handler.open("go")
    rig.handler.wait_finished(BACKLOG // 4)
    rig.amqp.publish_all(rig.queue, backlog(range(BACKLOG, BACKLOG + 20), key="hot", add=1))

    daemon.wait_settled("done", BACKLOG + 20)
    assert [run.name for run in rig.handler.started()] == [*range(BACKLOG + 20)]
    assert rig.state("hot") == BACKLOG + 20


def test_the_backlog_of_a_stuck_key_does_not_hold_up_that_of_another(rig: Rig):
    stuck = backlog(["stuck"] * BACKLOG, gate="never")
    daemon = start_behind(rig, narrow(rig, job=KEYED, **ROOMY), stuck + backlog(key="other"))

    rig.handler.open("go")

    daemon.wait_settled("done", BACKLOG)
    assert [run.name for run in rig.handler.finished()] == [*range(BACKLOG)]
    assert len(rig.handler.started("stuck")) == 1


@pytest.mark.parametrize("ids", [{"id": "${payload.name}"}, {}], ids=["with ids", "without"])
def test_a_crash_while_jobs_are_set_aside_loses_and_doubles_none(rig: Rig, ids):
    names = range(2 * BACKLOG)
    config = narrow(rig, FAIR, KEYED | ids, locks={"lease": "1s"})
    victim = rig.start(config)
    rig.amqp.publish_all(rig.queue, backlog(names, add=1))
    wait_for("the first copies", lambda: victim.settled("deferred"), every=0.005)

    victim.kill()

    rig.handler.open("go")
    heir = rig.start(config)
    rig.handler.wait_finished(len(names))
    wait_empty(rig, heir)
    assert [name for name in names if rig.state(str(name)) != 1] == []
    assert rig.amqp.depth(rig.dead_queue) == 0


def test_a_pause_stops_the_jobs_that_were_set_aside(rig: Rig):
    config = narrow(rig, FAIR)
    daemon = start_behind(rig, config, backlog())
    rig.handler.wait_started(SLOTS)

    rig.cli("pause", rig.queue, config=config)

    daemon.wait_metric("queue_paused", 1)
    rig.handler.open("go")
    daemon.wait_settled("done", SLOTS)
    holds_for("no job starts", lambda: len(rig.handler.started()) == SLOTS, 0.5)
    rig.cli("resume", rig.queue, config=config)
    assert_each_runs_once(rig, daemon, backlog())


def test_ordered_keys_that_are_sent_one_after_another_all_run_at_once_through_a_restart(rig: Rig):
    keys, length, middle = "abcdefghijkl", 80, 20
    gates = {0: {"gate": "first"}, middle: {"gate": "middle"}}
    jobs = [{"name": n, "key": key, **gates.get(n, {})} for key in keys for n in range(length)]
    config = narrow(rig, {"ordered": True, "prefetch": 64}, KEYED, pool={"concurrency": 16})
    old = rig.start(config)
    rig.amqp.publish_all(rig.queue, jobs)

    rig.handler.wait_started(len(keys), name=0)
    rig.handler.open("first")
    rig.handler.wait_started(len(keys), name=middle)
    moves = old.metric("order_moves_total", queue=rig.queue)
    assert moves > 0
    assert old.stop() == 0
    new = rig.start(config)
    rig.handler.wait_started(2 * len(keys), name=middle)
    rig.handler.open("middle")

    runs = rig.handler.wait_finished(len(jobs), timeout=90)
    for key in keys:
        assert [run.name for run in runs if run.payload["key"] == key] == [*range(length)]
    assert moves + new.metric("order_moves_total", queue=rig.queue) <= 2 * len(jobs)
    wait_empty(rig, new)


def test_an_overflow_queue_that_was_deleted_is_declared_again(rig: Rig):
    earlier, later = backlog(), backlog(range(BACKLOG, 2 * BACKLOG), gate="again")
    daemon = start_behind(rig, narrow(rig, FAIR), earlier)
    rig.handler.open("go")
    assert_each_runs_once(rig, daemon, earlier)

    for queue in rig.amqp.overflow_queues(rig.queue):
        rig.amqp.delete(queue)

    rig.amqp.publish_all(rig.queue, later)
    wait_set_aside(rig)
    rig.handler.open("again")
    assert_each_runs_once(rig, daemon, earlier + later)
    daemon.wait_ready()


def pass_a_backlog_through_the_back_of_the_queue(rig: Rig, daemon) -> None:
    jobs = backlog(range(60)) + small()
    rig.amqp.publish_all(rig.queue, jobs)

    daemon.wait_settled("done", len(SMALL))

    assert daemon.settled("deferred")
    assert rig.amqp.set_aside(rig.queue) == rig.amqp.delayed(rig.queue) == 0
    rig.handler.open("go")
    assert_each_runs_once(rig, daemon, jobs)


def test_a_single_active_consumer_passes_a_backlog_and_gives_the_standby_none_of_it(rig: Rig):
    rig.amqp.declare(rig.queue, single_active_consumer=True)
    config = narrow(rig, FAIR, PER_TENANT, **ROOMY)
    active, _ = rig.start(config), rig.start(config)

    pass_a_backlog_through_the_back_of_the_queue(rig, active)

    assert {run.daemon_pid for run in rig.handler.started()} == {active.process.pid}


@pytest.mark.xdist_group("managed")
def test_a_backlog_is_passed_in_a_vhost_that_has_no_room_for_another_queue(rig: Rig, vhost):
    vhost.limit_queues(2)
    daemon = rig.start(narrow(rig, FAIR, PER_TENANT, **ROOMY))

    pass_a_backlog_through_the_back_of_the_queue(rig, daemon)

    assert rig.amqp.overflow_queues(rig.queue) == []
    daemon.wait_ready()


@pytest.mark.xdist_group("managed")
def test_an_alarm_that_holds_up_the_copies_does_not_stop_a_fair_queue(rig: Rig, set_alarm):
    config = narrow(rig, FAIR)
    assert rig.start(config).stop() == 0
    rig.amqp.publish_all(rig.queue, backlog())
    set_alarm(True)
    daemon = rig.start(config)
    wait_for("copies to be held up", lambda: daemon.metric("jobs_unsettled"))

    rig.handler.open("go")

    rig.handler.wait_finished(BACKLOG - 2 * PREFETCH)
    set_alarm(False)
    assert_each_runs_once(rig, daemon, backlog())


@pytest.mark.parametrize("where", ["queue", "message"])
def test_a_job_does_not_escape_its_time_to_live_by_being_set_aside(rig: Rig, where):
    hour_ms = 3_600_000
    rig.amqp.declare(rig.queue, **({"message_ttl": hour_ms} if where == "queue" else {}))
    early = rig.start(narrow(rig, FAIR))
    expiration = {"expiration": str(hour_ms)} if where == "message" else {}
    rig.amqp.publish_all(rig.queue, backlog(), **expiration)
    wait_set_aside(rig)
    assert early.stop() == 0
    rig.handler.open("go")
    # Python cannot sleep under libfaketime.
    handler = rig.handler.config() | {"env": {"LD_PRELOAD": ""}}
    config = narrow(rig, FAIR, {"handler": handler})

    late = rig.start(config, env=faketime_environment() | {"FAKETIME": "+2h"})

    wait_empty(rig, late)
    assert len(rig.handler.finished()) <= 2 * PREFETCH
    letters = rig.cli_json("dead", "list", rig.queue, "--json", "--limit", "1000")
    assert len(letters) > BACKLOG // 2 and {letter["reason"] for letter in letters} == {"expired"}
