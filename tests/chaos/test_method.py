"""The schedule, the sabotages, the evidence of setting aside, and the soak's verdict."""

from collections import Counter
from types import SimpleNamespace

import pytest

from chaos.levels import TOLERANCES, still_growing
from chaos.overflow import COPIES, MOVES, QUEUES_USED, has_set_aside, read_counters
from chaos.sabotage import SABOTAGES, sabotaged
from chaos.schedule import Clock, Track, plan
from rig import ROOT

TRACK = Track("replica", ["kill", "stop", "term"], period=4)


def test_the_seed_decides_the_schedule():
    assert plan(1, TRACK, 60) == plan(1, TRACK, 60) != plan(2, TRACK, 60)


def test_the_shortest_run_has_every_kind_of_fault():
    assert sorted(fault.kind for fault in plan(1, TRACK, 1)) == TRACK.kinds


def test_the_schedule_waits_for_a_fault_that_overruns(monkeypatch):
    real = [100]
    monkeypatch.setattr("chaos.schedule.time", SimpleNamespace(monotonic=lambda: real[0]))
    clock = Clock(overlap=6)
    with clock.fault():
        real[0] += 50
    real[0] += 1
    assert clock.now() == 7


@pytest.mark.parametrize("safeguard", SABOTAGES)
def test_a_sabotage_changes_the_lua_and_keeps_its_length(safeguard):
    lua = b"".join(path.read_bytes() for path in (ROOT / "src/store").rglob("*.lua"))
    changed = sabotaged(lua, safeguard)
    assert changed != lua
    assert len(changed) == len(lua)
    with pytest.raises(LookupError):
        sabotaged(changed, safeguard)


def test_only_copies_of_the_banks_jobs_and_a_used_overflow_queue_show_setting_aside():
    counters = read_counters(
        'leasehold_jobs_total{job_name="transfer",outcome="deferred"} 5\n'
        'leasehold_jobs_total{outcome="deferred",job_name="grouped"} 2\n'
        'leasehold_jobs_total{job_name="transfer",outcome="done"} 100\n'
        'leasehold_jobs_total{job_name="edit",outcome="deferred"} 100\n'
        'leasehold_order_moves_total{queue="bank"} 3\n'
        'leasehold_order_moves_total{queue="composed"} 100\n'
    )
    used = Counter({QUEUES_USED: 1})
    assert counters == {COPIES: 7, MOVES: 3}
    assert [has_set_aside(it) for it in (counters, used, counters + used)] == [False, False, True]


def warming_up():
    return [dict.fromkeys(TOLERANCES, 10 * min(round_, 10)) for round_ in range(40)]


def test_growth_that_ends_with_the_warm_up_is_level():
    assert list(still_growing(warming_up())) == []


@pytest.mark.parametrize("measure", TOLERANCES)
def test_a_steady_leak_is_not_level(measure):
    samples = [s | {measure: s[measure] + 2 * n} for n, s in enumerate(warming_up())]
    (complaint,) = still_growing(samples)
    assert complaint.startswith(measure)
