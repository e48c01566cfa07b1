"""What `status`, `job`, the console and the scaler's gauge say of backlogs."""

import pytest

from backlogs import (
    BACKLOG,
    FAIR,
    KEYED,
    PER_TENANT,
    ROOMY,
    SLOTS,
    SMALL,
    backlog,
    narrow,
    small,
    start_behind,
    wait_set_aside,
)
from rig import Rig, wait_for
from rig.console import Console


def tenant(name: str, waiting: int, running: int = 0) -> dict:
    return {"tenant": name, "running": running, "waiting": waiting}


def wait_equal(what: str, read, expected) -> None:
    """If the wait is in vain, the failure shows how the two differ."""
    try:
        wait_for(what, lambda: read() == expected(), every=0.1)
    except TimeoutError:
        assert read() == expected()


def test_status_and_job_count_the_jobs_that_were_set_aside(rig: Rig):
    config = narrow(rig, FAIR, {"id": "${payload.name}"})
    start_behind(rig, config, [*backlog(), *small(), {"name": "no tenant"}])

    def status() -> dict:
        [queue] = rig.cli_json("status", "--json", config=config)[0]["queues"]
        # Status leaves out `tenants` until a replica has reported some.
        return {name: queue.get(name) for name in ("ready", "set_aside", "tenants")}

    def expected() -> dict:
        aside = rig.amqp.set_aside(rig.queue)
        big = tenant("big", BACKLOG - SLOTS, running=SLOTS)
        tenants = [big, tenant("small", len(SMALL)), tenant("", 1)]
        return {"ready": aside, "set_aside": aside, "tenants": tenants}

    def counts_in_job() -> list[bool]:
        middle = str(BACKLOG // 2)
        [search] = rig.cli_json("job", "work", middle, "--json", config=config, expect=None)
        assert search["found"] == []
        count = str(rig.amqp.set_aside(rig.queue))
        return [count in part for part in search["unsearched"] if "set aside" in part]

    wait_equal("status to count them", status, expected)
    wait_equal("job to count them", counts_in_job, lambda: [True])
    table = rig.cli("status", config=config).stdout.partition("TENANT")[2]
    assert any({"big", str(BACKLOG - SLOTS)} <= set(row.split()) for row in table.splitlines())


def test_a_console_with_no_redis_names_its_ten_tenants_with_the_most_waiting(rig: Rig):
    console = Console(rig, narrow(rig, FAIR | {"prefetch": 128}) | {"redis": None})
    rig.amqp.publish_all(rig.queue, backlog(range(SLOTS), tenant="t12"))
    rig.handler.wait_started(SLOTS)

    for count in range(1, 13):
        rig.amqp.publish_all(rig.queue, backlog(range(count), tenant=f"t{count}"))

    def listed() -> list | None:
        return console.get("status")["queues"][0].get("tenants")

    most = [tenant("t12", 12, running=SLOTS), *(tenant(f"t{n}", n) for n in range(11, 2, -1))]
    wait_equal("the tenants", listed, lambda: most)


@pytest.mark.parametrize(
    ("job", "usable"), [(KEYED, 1), (PER_TENANT, SLOTS)], ids=["one key", "one limit"]
)
def test_a_backlog_that_more_slots_would_not_help_asks_for_none(rig: Rig, job, usable):
    daemon = start_behind(rig, narrow(rig, job=job, **ROOMY), backlog(key="hot"))
    daemon.wait_metric("usable_slots", usable, queue=rig.queue)

    # This job shows that the gauge has been updated since the backlog was set aside.
    rig.amqp.publish_all(rig.queue, backlog(["cold"], tenant="small"))

    daemon.wait_metric("usable_slots", usable + 1, queue=rig.queue, jobs="held")
    assert daemon.metric("usable_slots", queue=rig.queue, jobs="ready") == 0


@pytest.mark.parametrize("queue", [{}, FAIR], ids=["in its queue", "set aside"])
def test_a_backlog_that_waits_only_for_slots_asks_for_one_for_each_job(rig: Rig, queue):
    daemon = rig.start(narrow(rig, queue))

    rig.amqp.publish_all(rig.queue, backlog())

    if queue:
        wait_set_aside(rig)
    daemon.wait_metric("usable_slots", BACKLOG, queue=rig.queue)
    assert daemon.metric("usable_slots", queue=rig.queue, jobs="ready") > BACKLOG / 2
