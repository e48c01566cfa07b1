"""Many Python coroutines that wait at once in one child."""

import os
import sys
import time
from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from benches.contenders import JOB, ROOT, Leasehold, Stage
from benches.fleet import resident_bytes
from benches.measures import IDLE_SECONDS, MIB, NS_PER_MS, Figures
from benches.run import POLL, SETTLE, Run, new_probe
from rig.waiting import wait_for

AT_ONCE = 1_000


@dataclass(frozen=True)
class OneLoop(Leasehold):
    python: bool = True

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "benches.workers.leasehold_coroutines"]
        config["jobs"][JOB]["handler"] |= {"command": command, "processes": 1, "in_flight": AT_ONCE}

    def environment(self, stage: Stage) -> dict[str, str]:
        return super().environment(stage) | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'python'}"}


def at_once(run: Run) -> Figures:
    """Sends all jobs to an idle worker, and watches its child until the last has ended."""
    ends = new_probe(run.stage.folder / "ends", run.probe.jobs)
    run = replace(run, ends=ends)
    threads: list[int] = []
    with run.workers() as fleet:
        run.await_consumers(fleet)
        time.sleep(IDLE_SECONDS)
        fleet.find_children()
        child = fleet.only_child()

        def have_all_ended() -> bool:
            threads.append(child.num_threads())
            return ends.started() == ends.jobs

        sent_at = time.time_ns()
        run.publish()
        wait_for("every job to end", have_all_ended, every=POLL)
        time.sleep(SETTLE)
        peak = resident_bytes(child.pid, "VmHWM")
    run.check_totals()
    ended = sorted(ends.times)
    starts = enumerate(sorted(run.probe.times), 1)
    return {
        "at_once": max(started - bisect_right(ended, start) for started, start in starts),
        "threads": max(threads),
        "child_peak": peak / MIB,
        "last_end": (ended[-1] - sent_at) / NS_PER_MS,
    }
