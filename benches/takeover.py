"""How long an ordered queue stands still when its sequencer goes away."""

import signal
import time
from dataclasses import dataclass

from benches.contenders import Leasehold
from benches.measures import Figures
from benches.run import POLL, Run
from rig.waiting import wait_for

# RabbitMQ drops a silent connection after two or three heartbeats of 10 s.
DROP_TIMEOUT = 60


@dataclass(frozen=True)
class LostSequencer(Leasehold):
    ordered: bool = True
    ends_by: signal.Signals = signal.SIGTERM


def takeover(run: Run) -> Figures:
    """Until the next job starts: from the signal, or from when the broker drops a frozen one."""
    assert isinstance(run.contender, LostSequencer)
    ends_by = run.contender.ends_by

    def await_consumers(suffix: str, count: int, every: float = POLL) -> None:
        queue = run.stage.name + suffix
        wait_for(
            f"{count} consumers of {queue}",
            lambda: run.servers.consumers(queue) == count,
            DROP_TIMEOUT,
            every=every,
        )

    with run.launch() as sequencer:
        await_consumers("", 1)
        with run.workers() as successor:
            await_consumers(".ordered", 2)
            since = time.time_ns()
            sequencer.signal(ends_by)
            if ends_by != signal.SIGSTOP:
                await_consumers(".ordered", 1)
            run.publish()
            if ends_by == signal.SIGSTOP:
                # The successor subscribes within some round trips, so we look with no pause.
                await_consumers("", 0, every=0)
                since = time.time_ns()
                # Its share of the jobs would wait until the broker drops its other connection too.
                sequencer.signal(signal.SIGKILL)
            run.await_end(successor)
    run.check_totals()
    return {"takeover": (min(run.probe.times) - since) / 1e9}
