"""Failed jobs wait in the broker and run again; delayed ones wait there first."""

import time
from itertools import pairwise

import pytest

from rig import Rig, Run, holds_for, wait_for

# How late a run may be on a busy test machine. That none is early is checked with no slack.
SLACK = 1.5


def pauses(runs: list[Run]) -> list[float]:
    return [later.started - earlier.finished for earlier, later in pairwise(runs)]


def test_a_failing_job_is_retried_unchanged_then_listed_then_replayed_from_attempt_one(rig: Rig):
    binding = {"exchange": "amq.topic", "routing_key": f"{rig.namespace}.#"}
    job = rig.job(retry={"attempts": 3, "delay": "1s"})
    daemon = rig.start(rig.config(jobs={"work": job}, queues={rig.queue: {"bindings": [binding]}}))
    rig.publish({"name": "patient", "fail": 1, "after": "10m"})
    daemon.wait_settled("retried")

    key, headers = f"{rig.namespace}.order.paid", {"tenant": "acme", "trail": {"hops": [1, 2]}}
    payload = {"name": "doomed", "fail": 99}
    rig.amqp.publish(key, payload, exchange="amq.topic", message_id="m", headers=headers)

    daemon.wait_settled("dead")
    runs = rig.handler.started("doomed")
    assert [run.attempt for run in runs] == [1, 2, 3]
    first, second = pauses(runs)
    assert 0.5 <= first <= 1 + SLACK
    assert 1 <= second <= 2 + SLACK

    # More often than the 20 deliveries after which a quorum queue drops a message by default.
    for _ in range(25):
        [letter] = rig.cli_json("dead", "list", rig.queue, "--json")
        assert (letter["id"], letter["attempts"], letter["payload"]) == ("m", 3, payload)

    rig.cli("dead", "replay", rig.queue)
    runs = rig.handler.wait_started(4, name="doomed")
    assert runs[3].attempt == 1
    for run in runs:
        assert (run.job["id"], run.job["headers"], run.job["routing_key"]) == ("m", headers, key)
    assert len(rig.handler.started("patient")) == 1


def test_the_pause_doubles_up_to_its_cap(rig: Rig):
    retry = {"delay": "200ms", "max_delay": "800ms"}
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry=retry)}))

    rig.publish({"fail": 6})

    daemon.wait_settled("done")
    full_pauses = [0.2, 0.4, 0.8, 0.8, 0.8, 0.8]
    for pause, full in zip(pauses(rig.handler.started()), full_pauses, strict=True):
        assert full / 2 <= pause <= full + SLACK


def test_jobs_that_fail_together_come_back_apart(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"delay": "4s"})}))

    rig.amqp.publish_all(rig.queue, [{"name": n, "fail": 1} for n in range(40)])

    daemon.wait_settled("done", 40)
    waits = [pauses(rig.handler.started(n))[0] for n in range(40)]
    assert min(waits) >= 2
    assert max(waits) - min(waits) >= 0.8


def test_a_handlers_own_pause_is_never_early(rig: Rig):
    daemon = rig.start(rig.config(jobs={"work": rig.job(retry={"delay": "1h"})}))
    wanted = [100, 150, 730, 1250, 3100]

    rig.amqp.publish_all(rig.queue, [{"name": ms, "fail": 1, "after": f"{ms}ms"} for ms in wanted])

    daemon.wait_settled("done", len(wanted))
    for ms in wanted:
        assert pauses(rig.handler.started(ms))[0] >= ms / 1000


def test_a_message_that_no_job_takes_waits_for_a_replica_that_knows_it(rig: Rig):
    old = rig.start(rig.config(jobs={"old": rig.job(type="old")}))
    rig.publish({}, type="new")
    wait_for("a retry", lambda: old.settled("retried", job_name=""))
    assert old.stop() == 0

    rig.start(rig.config(jobs={"old": rig.job(type="old"), "new": rig.job(type="new")}))

    assert rig.handler.wait_finished()[0].job["job"] == "new"


def test_a_delay_is_never_early_and_a_long_one_never_blocks_a_short_one(rig: Rig):
    rig.start()
    due = {}

    for name, delay, seconds in [("month", "30d", None), ("slow", "6s", 6), ("fast", "100ms", 0.1)]:
        due[name] = seconds and time.time() + seconds
        rig.cli("enqueue", "work", f'{{"name": "{name}"}}', "--delay", delay)

    runs = rig.handler.wait_finished(2)
    assert [run.name for run in runs] == ["fast", "slow"]
    for run in runs:
        assert run.started >= due[run.name]
        assert (run.attempt, run.job["headers"], run.job["routing_key"]) == (1, {}, rig.queue)
    assert rig.amqp.delayed(rig.queue) == 1


def test_a_delay_runs_its_course_with_no_daemon(rig: Rig):
    rig.cli("enqueue", "work", "{}", "--delay", "700ms")

    wait_for("the job to be ready", lambda: rig.amqp.depth(rig.queue) == 1)

    assert rig.amqp.delayed(rig.queue) == 0


def test_a_pending_retry_survives_a_killed_daemon(rig: Rig):
    daemon = rig.start()
    rig.publish({"fail": 1, "after": "2s"})
    daemon.wait_settled("retried")

    daemon.kill()

    rig.start()
    wait_for("attempt 2", lambda: 2 in [run.attempt for run in rig.handler.finished()])


@pytest.mark.timeout(600)
def test_50_000_delayed_jobs_stay_in_the_broker_across_a_restart(rig: Rig):
    daemon = rig.start()

    rig.cli("enqueue", "work", "--delay", "1h", stdin="{}\n" * 50_000, timeout=500)

    assert daemon.stop() == 0
    daemon = rig.start()
    daemon.wait_metric("queue_messages", 50_000, queue=rig.queue, state="delayed")
    holds_for("the daemon holds nothing", lambda: daemon.metric("held_bytes") == 0, 1)
    assert daemon.metric("jobs_total") == 0
    assert rig.amqp.delayed(rig.queue) == 50_000
