"""Faults that freeze a handler at a point of its transaction. See handler.py."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGSTOP

from chaos.ledger.workload import TIMEOUT
from chaos.replica import Faults, Replica
from chaos.workload import LEASE
from rig import wait_for

POINTS = {
    "before": "before its transaction",
    "read": "between its read and its write",
    "written": "between its write and leasehold.commit",
    "committing": "between leasehold.commit and COMMIT",
    "after": "after its transaction",
}
# The seconds for which a fault waits for a run to reach its point.
AIM = 3


class Freezes:
    def __init__(self, folder: Path, send: Callable[[str], object]) -> None:
        """`send` has jobs of the given name sent, so that a freeze soon finds a run."""
        self._send = send
        # By kind: the faults that found no run to freeze.
        self.missed: Counter[str] = Counter()
        self._folder = folder

    def of_replica(self, replica: Replica) -> Faults:
        """The daemon freezes too, as in a paused machine. Otherwise it would renew the lease."""

        def hold(seconds: float) -> None:
            replica.daemon.signal(SIGSTOP)
            time.sleep(LEASE + seconds)
            replica.daemon.signal(SIGCONT)

        return self._faults(
            "replica and handler", "transfer", lambda: replica.daemon.process.pid, hold
        )

    def of_endpoint(self) -> Faults:
        return self._faults(
            "endpoint", "wire", lambda: "endpoint", lambda s: time.sleep(TIMEOUT + s)
        )

    def _faults(
        self, title: str, job: str, owner: Callable[[], object], hold: Callable[[float], None]
    ) -> Faults:
        def freeze(kind: str, point: str, seconds: float) -> None:
            request = self._folder / f"freeze-{owner()}-{point}"
            draft = request.with_suffix(".draft")
            draft.write_text("alert" if round(seconds * 100) % 2 else "")
            draft.rename(request)
            self._send(job)
            with suppress(TimeoutError):
                wait_for("a run", lambda: not request.exists(), AIM, every=0.005)
            try:
                request.unlink()
                self.missed[kind] += 1
            except FileNotFoundError:
                hold(seconds)
                (self._folder / f"frozen-{owner()}").unlink()

        kinds = {f"{title}: frozen {where}": point for point, where in POINTS.items()}
        return {kind: partial(freeze, kind, point) for kind, point in kinds.items()}
