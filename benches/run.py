"""One run of one contender: a new queue and namespace, a probe, and a check of the totals."""

import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benches.contenders import Contender, Stage, plain_environment
from benches.fleet import Fleet, RunError
from benches.probe import BYTES_PER_JOB, Probe
from benches.relay import farther_away
from benches.servers import Servers, overflow_queues
from rig.waiting import wait_for

POLL = 0.02
STALL_TIMEOUT = 30
# From the last job's start, for its sleep, commit and ack.
SETTLE = 0.2


@dataclass(frozen=True)
class Load:
    """What the jobs of a scenario are."""

    locked: bool = True
    #: A locked job adds one to the count of each key. Without this it only holds them.
    counts: bool = True
    #: Every Nth job, from the first, has the one hot key. The rest have a key each.
    hot_every: int | None = None
    hot_ms: int = 0
    cold_ms: int = 0
    #: Makes each job a transfer, which also writes one of this many other keys.
    payees: int | None = None
    #: Leaves each job only that other key.
    only_payees: bool = False
    #: The round trip that is added between every contender and Redis.
    relay_ms: float = 0

    def is_hot(self, n: int) -> bool:
        return self.hot_every is not None and n % self.hot_every == 0

    def keys(self, jobs: int) -> int:
        if self.only_payees:
            return min(jobs, self.payees or 0)
        hot = len(range(0, jobs, self.hot_every)) if self.hot_every else 0
        return jobs - hot + min(hot, 1) + min(jobs, self.payees or 0)

    def writes(self, jobs: int) -> int:
        return jobs * (2 if self.payees and not self.only_payees else 1)


@dataclass(frozen=True)
class Run:
    servers: Servers
    stage: Stage
    contender: Contender
    load: Load
    probe: Probe
    #: Where jobs also note their end, for a measure that needs it.
    ends: Probe | None = None

    def publish(self, rate: int | None = None) -> Probe:
        """Publishes every job, at once or at a steady rate. With a rate, gives when each left."""
        sent = new_probe(self.stage.folder / "sent", self.probe.jobs)
        options = {
            "jobs": self.probe.jobs,
            "envelope": self.contender.envelope,
            "hot-every": self.load.hot_every,
            "payees": self.load.payees,
            "hot-ms": self.load.hot_ms,
            "cold-ms": self.load.cold_ms,
            "rate": rate,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        subprocess.run(
            self.stage.bare("publish", *flags), env={"BENCH_PROBE": sent.path}, check=True
        )
        return sent

    def launch(self) -> Fleet:
        env = plain_environment() | self.contender.environment(self.stage)
        env["BENCH_PROBE"] = self.probe.path
        if self.ends:
            env["BENCH_ENDS"] = self.ends.path
        return Fleet(self.contender.commands(self.stage), env, self.stage.folder / "log")

    @contextmanager
    def workers(self) -> Iterator[Fleet]:
        """Starts the contender, and at the end stops it as an operator would."""
        with self.launch() as fleet:
            yield fleet
            fleet.stop()
        wait_for("the consumers to leave", lambda: self.servers.consumers(self.stage.name) == 0)

    def await_consumers(self, fleet: Fleet) -> None:
        def all_there() -> bool:
            fleet.check()
            queue = self.contender.consumed_queue(self.stage)
            # A replica of leasehold counts several times once its window has grown.
            return self.servers.consumers(queue) >= self.contender.replicas

        wait_for("every replica to consume", all_there, every=POLL)

    def await_jobs(
        self, fleet: Fleet, jobs: int, watch: Callable[[int], object] = lambda _: None
    ) -> None:
        """Waits until so many have started, and tells `watch` each count on the way."""
        seen, seen_at = 0, time.monotonic()
        while (started := self.probe.started()) < jobs:
            fleet.check()
            watch(started)
            if started > seen:
                seen, seen_at = started, time.monotonic()
            elif time.monotonic() > seen_at + STALL_TIMEOUT:
                raise RunError(f"stalled at {started:,} of {self.probe.jobs:,} jobs")
            # Counting takes longer with more jobs; this keeps it to a small part of a core.
            time.sleep(max(POLL, self.probe.jobs / 10_000_000))

    def await_end(self, fleet: Fleet, watch: Callable[[int], object] = lambda _: None) -> None:
        self.await_jobs(fleet, self.probe.jobs, watch)
        time.sleep(SETTLE)

    def await_safe_acks(self) -> None:
        """leasehold keeps a receipt for each job until it knows that the broker has its ack."""
        receipts = f"{self.stage.prefix}receipts"
        wait_for("every ack to be safe", lambda: not self.servers.has_key(receipts), every=POLL)

    def check_totals(self) -> None:
        """Each job ran once and was acked, and no update was lost. This deletes the state."""
        jobs = self.probe.jobs
        keys, total = self.servers.sweep(f"{self.stage.prefix}state:")
        has_state = self.load.locked and self.load.counts
        queues = {self.stage.name, self.contender.consumed_queue(self.stage)}
        queues |= {name for queue in queues for name in overflow_queues(queue)}
        totals = {
            "jobs started": (self.probe.started(), jobs),
            "jobs run twice": (self.probe.repeated(), 0),
            "messages left": (sum(map(self.servers.messages, queues)), 0),
            "keys": (keys, self.load.keys(jobs) if has_state else 0),
            "sum of counts": (total, self.load.writes(jobs) if has_state else 0),
        }
        wrong = [
            f"{what}: {got:,}, not {due:,}" for what, (got, due) in totals.items() if got != due
        ]
        if wrong:
            raise RunError("; ".join(wrong))


def new_probe(path: Path, jobs: int) -> Probe:
    path.write_bytes(bytes(BYTES_PER_JOB * jobs))
    return Probe(str(path))


@contextmanager
def new_run(servers: Servers, contender: Contender, load: Load, jobs: int) -> Iterator[Run]:
    # A name must not come again: the broker's witness would take the swept Redis for a loss.
    name = f"bench_{secrets.token_hex(4)}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=name, dir="/dev/shm")))
        if contender.has_redis_replica:
            servers = stack.enter_context(servers.with_replicated_redis(folder))
        stack.enter_context(servers.queue(name))
        redis_url = stack.enter_context(farther_away(servers.redis_url, load.relay_ms))
        stage = Stage(
            name,
            folder,
            servers.amqp_url,
            redis_url,
            load.locked,
            bool(load.payees),
            load.counts,
            load.only_payees,
        )
        log = stage.folder / "log"
        log.touch()
        try:
            yield Run(servers, stage, contender, load, new_probe(stage.folder / "probe", jobs))
        except (RunError, OSError, subprocess.SubprocessError) as cause:
            raise RunError(f"{cause}\n{log.read_text(errors='replace')[-3000:]}") from cause
        finally:
            servers.sweep(stage.prefix)
