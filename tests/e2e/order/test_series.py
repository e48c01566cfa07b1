"""Quick jobs on a busy key run as a series in the sequencer's replica, in their order."""

from itertools import pairwise

import pytest

from rig import holds_for, wait_for, wait_for_count
from rig.redis_groups import QUICK_SYNC, is_synced_replica, replica_of
from rig.refused_event import RefusedEvent
from shared import event, events_queue

BOTH_COMMITS = pytest.mark.parametrize("commit", ["each", "grouped"])


def start(rig, commit, publish_to=(), **sections):
    work = rig.job(
        id="${payload.n}",
        write=["${payload.keys[*]}"],
        commit=commit,
        publish_to=["amq.direct", *publish_to],
        retry={"attempts": 3, "delay": "100ms"},
    )
    queues = {rig.queue: {"ordered": True}}
    return rig.start(rig.config(queues=queues, jobs={"work": work}, **sections))


def run_backlog(rig, daemon, count, scripts=None, keys_of=lambda _: ["a"]):
    """All jobs have their places before the first one ends."""
    scripts = {0: {"gate": "go"}} | (scripts or {})
    jobs = [{"n": n, "keys": keys_of(n), "add": 1} | scripts.get(n, {}) for n in range(count)]
    rig.amqp.publish_all(rig.queue, jobs)
    daemon.wait_metric("order_jobs", count - 1, state="waiting")
    rig.handler.open("go")


def started(rig):
    return [run.payload["n"] for run in rig.handler.started()]


def counts_seen(rig):
    """By job, the count that its last run found on the key."""
    return {run.payload["n"]: run.job["state"]["a"] or 0 for run in rig.handler.started()}


def wait_nothing_left(rig):
    prefix = f"{{{rig.namespace}}}:"

    def is_clean():
        order_keys = rig.redis.keys(f"{prefix}order:*")
        return len(order_keys) == 1 and not rig.redis.exists(f"{prefix}receipts")

    wait_for("no place and no receipt to be left", is_clean)


@pytest.mark.parametrize("has_redis_replica", [False, True])
def test_grouped_transfers_from_one_account_commit_in_groups_and_in_order(rig, has_redis_replica):
    if has_redis_replica:
        replica = rig.run_server(replica_of(rig.private_redis(QUICK_SYNC), rig.folder / "replica"))
        wait_for("the replica to sync", lambda: is_synced_replica(replica))
    daemon = start(rig, "grouped")

    run_backlog(rig, daemon, 900, keys_of=lambda n: ["a", f"payee {n % 7}"])

    daemon.wait_settled("done", 900)
    assert counts_seen(rig) == {n: n for n in range(900)}
    fences = [run.job["fence"] for run in rig.handler.started()]
    assert all(earlier < later for earlier, later in pairwise(fences))
    # The keys are held once for each group.
    assert daemon.metric("lock_hold_seconds_count") < 900
    wait_nothing_left(rig)


@BOTH_COMMITS
def test_no_job_starts_while_the_one_before_it_waits_for_its_retry(rig, commit):
    daemon, flaky = start(rig, commit), range(20, 400, 41)

    run_backlog(rig, daemon, 400, {n: {"fail": 1} for n in flaky})

    daemon.wait_settled("done", 400)
    assert started(rig) == sorted([*range(400), *flaky])
    assert counts_seen(rig) == {n: n for n in range(400)}
    # The jobs that went back to the sequencer have spent nothing, and count as nothing.
    assert (daemon.settled("retried"), daemon.settled("requeued")) == (len(flaky), 0)
    wait_nothing_left(rig)


@BOTH_COMMITS
def test_a_dead_letter_halts_the_rest_of_its_series(rig, commit):
    daemon = start(rig, commit)

    run_backlog(rig, daemon, 300, {150: {"reply": {"outcome": "reject", "error": "as planned"}}})

    daemon.wait_metric("order_jobs", 149, state="parked")
    assert (started(rig), rig.state("a")) == (list(range(151)), 150)
    rig.cli("order", "skip", rig.queue, "a")
    daemon.wait_settled("done", 299)
    assert started(rig) == list(range(300))


@BOTH_COMMITS
def test_the_jobs_behind_a_slow_one_go_back_to_the_sequencer(rig, commit):
    daemon = start(rig, commit)

    run_backlog(rig, daemon, 300, {150: {"gate": "on"}})

    daemon.wait_settled("done", 150)
    rig.handler.wait_started(151)
    daemon.wait_metric("jobs_waiting", 0)
    rig.handler.open("on")
    daemon.wait_settled("done", 300)
    assert started(rig) == list(range(300))
    wait_nothing_left(rig)


@BOTH_COMMITS
def test_cancelled_jobs_and_duplicates_in_a_series_change_no_order(rig, commit):
    daemon = start(rig, commit)
    rig.cli("cancel", "work", "100")

    run_backlog(rig, daemon, 300, {200: {"n": 199}})

    daemon.wait_settled("done", 298)
    expected = [n for n in range(300) if n not in (100, 200)]
    assert counts_seen(rig) == {n: count for count, n in enumerate(expected)}
    assert (daemon.settled("cancelled"), daemon.settled("duplicate")) == (1, 1)


def test_jobs_that_send_among_grouped_ones_leave_nothing_behind(rig):
    events = events_queue(rig)
    daemon, senders = start(rig, "grouped"), [n for n in range(1, 600) if n % 13 < 2]

    run_backlog(rig, daemon, 600, {n: {"reply": {"publish": [event(events, n)]}} for n in senders})

    daemon.wait_settled("done", 600)
    assert [message.payload for message in rig.amqp.take(events, len(senders))] == senders
    assert (started(rig), rig.state("a")) == (list(range(600)), 600)
    wait_nothing_left(rig)


@BOTH_COMMITS
def test_no_event_passes_one_that_the_broker_refuses_even_through_a_crash(rig, commit):
    events, refused = events_queue(rig), RefusedEvent(rig)
    doomed = start(rig, commit, [refused.exchange], locks={"lease": "2s"})

    def sending(n):
        return {"reply": {"publish": [event(events, n), *([refused.message] if n == 100 else [])]}}

    run_backlog(rig, doomed, 200, {n: sending(n) for n in range(1, 200)})
    doomed.wait_metric("jobs_unsettled", 1)
    holds_for("the later events wait", lambda: rig.amqp.depth(events) <= 100, 0.5)
    assert started(rig) == list(range(101))
    refused.redeliver(doomed)
    rig.start()

    wait_for_count("commits", lambda: rig.state("a"), 200)
    wait_for(
        "no place to be left", lambda: not rig.redis.keys(f"{{{rig.namespace}}}:order:*places")
    )
    sent = [message.payload for message in rig.amqp.take(events, rig.amqp.depth(events))]
    assert list(dict.fromkeys(sent)) == list(range(1, 200))
    assert (rig.state("a"), counts_seen(rig)) == (200, {n: n for n in range(200)})


def test_a_slow_job_of_a_series_runs_once_when_its_sequencer_drains(rig):
    draining = start(rig, "each")
    run_backlog(rig, draining, 100, {50: {"gate": "on"}})
    rig.handler.wait_started(51)
    successor = rig.start()

    draining.process.terminate()
    successor.wait_metric("order_sequencer", 1)
    unsent = f"{{{rig.namespace}}}:order:{len(rig.queue)}:{rig.queue}:in:queue"
    wait_for("the job to be sent on", lambda: rig.redis.hlen(unsent) <= 49)
    rig.handler.open("on")

    assert draining.wait_exit() == 0
    wait_for_count("commits", lambda: rig.state("a") or 0, 100)
    assert started(rig) == list(range(100))


def test_slow_jobs_reach_the_other_replicas_after_fast_ones_have_stayed_with_the_sequencer(rig):
    daemons = [start(rig, "each", pool={"concurrency": 64}) for _ in range(2)]
    rig.amqp.publish_all(rig.queue, [{"n": n, "keys": [n]} for n in range(1000)])
    wait_for_count("fast jobs", lambda: sum(each.settled("done") for each in daemons), 1000)

    slow = [{"n": n, "keys": [n], "gate": "go"} for n in range(1000, 1300)]
    rig.amqp.publish_all(rig.queue, slow)

    wait_for("both to be busy", lambda: all(each.metric("jobs_running") for each in daemons))
    rig.handler.open("go")
    wait_for_count("done jobs", lambda: sum(each.settled("done") for each in daemons), 1300)


def test_a_key_of_the_wrong_type_among_the_places_loses_no_job(rig):
    line = f"{{{rig.namespace}}}:order:{len(rig.queue)}:{rig.queue}:writers:bad"
    rig.redis.set(line, "left by another program")
    keys = ["a"] * 20 + ["bad"] + ["a"] * 20
    rig.amqp.declare(rig.queue, "quorum", delivery_limit=50)
    rig.amqp.publish_all(rig.queue, [{"n": n, "keys": [k], "add": 1} for n, k in enumerate(keys)])
    daemon = start(rig, "each")
    daemon.wait_metric("order_sequencer", 1)
    holds_for("the last jobs wait", lambda: (rig.state("a") or 0) <= 20, 1)

    rig.redis.delete(line)

    wait_for("every job", lambda: (rig.state("a"), rig.state("bad")) == (40, 1))
