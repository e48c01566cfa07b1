"""Each probe sees the same under leasehold as under `celery worker`, or the manual says not."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from celery.app.task import Context

from celery_comparison.differences import ABSENT, DIFFERENCES
from celery_comparison.probes import messages, signals
from celery_comparison.running import NO_ANSWER, run
from celery_comparison.scenarios import PROBES, SCENARIOS
from celery_comparison.workers import CeleryWorker, LeaseholdWorker

WORKERS_AT_ONCE = 3


@pytest.fixture(scope="module")
def seen(new_project, request):
    """Gives what a probe saw under Celery and under leasehold. Each scenario runs only once."""
    threads = ThreadPoolExecutor(WORKERS_AT_ONCE)

    @cache
    def run_both(name):
        scenario, sides = SCENARIOS[name], []
        for kind in (CeleryWorker, LeaseholdWorker):
            project = new_project()
            worker = kind(project, scenario.settings(project.rig))
            sides.append(threads.submit(run, scenario, worker))
        return sides

    def seen(probe):
        scenario, _, name = probe.partition(": ")
        return [side.result()[name] for side in run_both(scenario)]

    # Workers mostly wait, so the scenarios of all selected tests are started ahead of them.
    for test in request.session.items:
        if test.module is request.module and hasattr(test, "callspec"):
            run_both(test.callspec.params["probe"].partition(": ")[0])
    yield seen
    threads.shutdown(cancel_futures=True)


@pytest.mark.parametrize("probe", PROBES)
def test_leasehold_does_as_celerys_worker_does(seen, probe):
    celerys, ours = seen(probe)
    assert celerys != NO_ANSWER, "the probe does not work under Celery's worker"
    declared = DIFFERENCES[probe].values if probe in DIFFERENCES else {}

    wrong = []
    for key in sorted({*celerys, *ours, *declared}):
        theirs, found = celerys.get(key, ABSENT), ours.get(key, ABSENT)
        if found != declared.get(key, theirs):
            but = f", but {declared[key]!r} is declared" if key in declared else ""
            wrong.append(f"{key}: Celery gives {theirs!r} and leasehold {found!r}{but}")
        elif key in declared and found == theirs:
            wrong.append(f"{key}: both give {found!r}, so this is no longer a difference")
    if wrong:
        pytest.fail("no answer" if ours == NO_ANSWER else "\n".join(wrong), pytrace=False)


def test_the_probes_make_celerys_worker_send_each_signal(seen):
    of_signals = {probe: probe.partition(": signal ")[2] for probe in PROBES}
    sent = {name for probe, name in of_signals.items() if name and seen(probe)[0]["sent in"]}
    assert set(signals.SIGNALS) - sent == signals.NOT_OF_A_WORKER


def test_the_messages_set_each_field_of_the_request(seen):
    defaults = {
        name: repr(value)
        for name, value in vars(Context).items()
        if not name.startswith("_") and not callable(value) and not isinstance(value, property)
    }
    requests = [seen(f"messages: {probe}")[0] for probe in messages.PROBES]
    never_set = {name for name, it in defaults.items() if all(r.get(name) == it for r in requests)}
    assert never_set <= messages.ALWAYS_THE_DEFAULT
