"""A small tenant passes a big one's backlog, and an urgent job passes those that a replica holds.

The simulation in src/admission has the shares. Here the big tenant's first jobs keep their slots
until its backlog has been set aside, and the order of the starts then shows who has passed.
"""

import json
import sys
import threading

import pytest

from backlogs import (
    BACKLOG,
    FAIR,
    KEYED,
    PER_TENANT,
    ROOMY,
    SLOTS,
    SMALL,
    assert_each_runs_once,
    backlog,
    narrow,
    small,
    start_behind,
    wait_set_aside,
)
from rig import Rig, wait_for
from rig.endpoint import Answer, Endpoint
from shared import BATCH_HANDLER

TOTAL = BACKLOG + len(SMALL)


def assert_small_passed(names: list) -> None:
    """`names` has every job once, in the order of starting."""
    assert sorted(names, key=str) == sorted([*range(BACKLOG), *SMALL], key=str)
    assert max(map(names.index, SMALL)) < BACKLOG / 4


def own_handler(rig: Rig, handler: dict, **job) -> dict:
    """A fair queue with no Redis, whose job has this handler in place of the scripted one."""
    config = narrow(rig, FAIR, job, redis=None)
    config["jobs"]["work"]["handler"] = handler
    return config


@pytest.mark.parametrize(
    ("job", "sections"),
    [(KEYED, {}), ({"limit": {"running": SLOTS}}, ROOMY)],
    ids=["for slots", "for a shared limit"],
)
def test_a_small_tenant_passes_a_backlog_that_waits(rig: Rig, job, sections):
    daemon = start_behind(rig, narrow(rig, FAIR, job, **sections), backlog() + small())

    rig.handler.open("go")

    daemon.wait_settled("done", TOTAL)
    assert_small_passed([run.name for run in rig.handler.started()])
    assert 0 < daemon.settled("deferred") <= 2 * BACKLOG


def test_a_limit_for_each_tenant_lets_a_small_one_pass_with_no_other_setting(rig: Rig):
    jobs = backlog() + small()
    daemon = start_behind(rig, narrow(rig, job=PER_TENANT, **ROOMY), jobs)

    daemon.wait_settled("done", len(SMALL))

    assert len(rig.handler.wait_started(SLOTS + len(SMALL))) == SLOTS + len(SMALL)
    rig.handler.open("go")
    assert_each_runs_once(rig, daemon, jobs)
    assert 0 < daemon.settled("deferred") <= 2 * BACKLOG
    assert not rig.amqp.exists(f"{rig.queue}.delay.100"), "a waiter went through a delay queue"


def test_being_set_aside_costs_no_attempt_and_a_retry_still_comes(rig: Rig):
    config = narrow(rig, FAIR, {"retry": {"attempts": 2, "delay": "100ms"}})
    daemon = start_behind(rig, config, backlog(fail=1) + small(fail=1))

    rig.handler.open("go")

    daemon.wait_settled("done", TOTAL)
    runs = rig.handler.started()
    assert_small_passed([run.name for run in runs if run.attempt == 1])
    assert sorted(run.attempt for run in runs) == [1] * TOTAL + [2] * TOTAL


def test_a_small_tenant_passes_on_an_ordered_queue(rig: Rig):
    daemon = rig.start(config := narrow(rig, FAIR | {"ordered": True}, KEYED))
    rig.amqp.publish_all(rig.queue, backlog() + small())

    def turns() -> int:
        return rig.cli_json("status", "--json", config=config)[0]["queues"][0]["order"]["running"]

    wait_for("every job to have its turn", lambda: turns() == TOTAL, every=0.2)
    wait_set_aside(rig, f"{rig.queue}.ordered")
    rig.handler.open("go")

    daemon.wait_settled("done", TOTAL)
    assert_small_passed([run.name for run in rig.handler.started()])


def test_a_small_tenant_passes_a_backlog_of_batches(rig: Rig):
    log, gate = rig.folder / "calls", rig.folder / "open"
    handler = {"kind": "process", "command": [sys.executable, "-IS", str(BATCH_HANDLER), str(log)]}
    config = own_handler(rig, handler, batch={"size": 4, "wait": "20ms"})
    daemon = start_behind(rig, config, backlog(gate=str(gate)) + small())

    gate.touch()

    daemon.wait_settled("done", TOTAL)
    batches = [json.loads(line)["jobs"] for line in log.read_text().splitlines()]
    assert_small_passed([job["payload"]["name"] for batch in batches for job in batch])
    assert max(map(len, batches)) == 4


def test_a_small_tenant_passes_a_backlog_of_commands(rig: Rig):
    script = 'echo "$(cat)" >> runs; until [ -e open ]; do sleep 0.02; done'
    config = own_handler(rig, {"kind": "exec", "command": ["sh", "-c", script]})
    daemon = start_behind(rig, config, backlog() + small())

    (rig.folder / "open").touch()

    daemon.wait_settled("done", TOTAL)
    lines = (rig.folder / "runs").read_text().splitlines()
    assert_small_passed([json.loads(line)["name"] for line in lines])


def test_messages_with_no_tenant_pass_a_backlog_of_requests(rig: Rig):
    gate = threading.Event()
    endpoint = rig.cleanup.enter_context(Endpoint(*[Answer(gate=gate)] * SLOTS))
    rig.cleanup.callback(gate.set)
    config = own_handler(rig, {"kind": "http", "url": endpoint.url})
    daemon = start_behind(rig, config, backlog() + [{"name": name} for name in SMALL])

    gate.set()

    daemon.wait_settled("done", TOTAL)
    assert_small_passed([json.loads(request.body)["name"] for request in endpoint.requests])


@pytest.mark.parametrize(
    ("kind", "priority", "types"),
    [("classic", 1, "a"), ("quorum", 5, "a"), ("classic", 9, "abc")],
    ids=["classic", "quorum", "types that share a handler"],
)
def test_an_urgent_job_passes_those_that_a_replica_holds(rig: Rig, kind, priority, types):
    rig.amqp.declare(rig.queue, kind, **({"max_priority": 9} if kind == "classic" else {}))
    config = rig.config(
        queues={rig.queue: {"prefetch": 64}},
        handlers={"app": rig.handler.config(in_flight=1)},
        defaults={"queue": rig.queue, "handler": "app"},
        jobs={"work": None} | {name: {"type": name} for name in types},
    )
    daemon, total = rig.start(config), 10 * len(types) + 1
    for name in types:
        rig.amqp.publish_all(rig.queue, backlog(range(10)), type=name)
    rig.handler.wait_started()

    rig.publish({"name": "urgent"}, type=types[-1], priority=priority)

    def held() -> float:
        return daemon.metric("jobs_running") + daemon.metric("jobs_waiting")

    wait_for("the replica to hold every job", lambda: held() == total)
    rig.handler.open("go")
    assert [run.name for run in rig.handler.wait_finished(total)].index("urgent") == 1
