"""Fair queues: what one tenant's backlog costs the others, and what fairness costs.

Every queue is filled before its worker starts. A time "from launch" includes the worker's start-up.
"""

import http.client
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from benches.contenders import JOB, Celery, Contender, Leasehold, Stage
from benches.fleet import Fleet, RunError
from benches.measures import MIB, NS_PER_MS, WARM_UP, Figures
from benches.probe import Probe
from benches.run import POLL, Run, new_probe
from benches.servers import job_queues, overflow_queues
from rig.ports import LOOPBACK, free_port

SECOND = 10**9
SLOTS = 16
JOB_MS = 20
# The longest wait for a backlog to be read past, in seconds.
PATIENCE = 200
# The broker is asked for a queue's length this often, in seconds.
COUNT_EVERY = 0.1

SMALL_JOBS = 20
LATER_JOBS = 20
# At this many a second, the later jobs do not keep step with the ends of the running ones.
LATER_RATE = 7

SHARES_MS = (5, 20, 50, 150, 500)
# Each tenant brings 200 s of work, so that none runs dry even if it gets every slot.
SHARES_JOBS = sum(200_000 // ms for ms in SHARES_MS)
SHARES_SECONDS = 10

SECONDS_AFTER_SETTING_ASIDE = 5
SECONDS_WITHOUT_FAIRNESS = 10

KEYS = 20
ORDERED_JOBS = 20_000
ORDERED_MS = 200
ORDERED_SECONDS = 20


@dataclass(frozen=True)
class SharedQueue(Leasehold):
    """One replica on a queue that tenants share. It has Redis only for a limit or for order."""

    is_fair: bool = False
    #: How many jobs of one tenant may run at once.
    limit: int | None = None
    slots: int = SLOTS
    admin_port: int = 0

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        config["pool"] = {"concurrency": self.slots}
        config["admin"] = {"listen": f"{LOOPBACK}:{self.admin_port}"}
        if self.is_fair:
            queue = config.setdefault("queues", {}).setdefault(stage.name, {})
            queue["fair_by"] = "${payload.tenant}"
        if self.limit:
            config["redis"] = {"url": stage.redis_url}
            config["jobs"][JOB]["limit"] = {"key": "t:${payload.tenant}", "running": self.limit}


@dataclass(frozen=True)
class CeleryPool(Celery):
    """One worker with a process for each slot, and Celery's default prefetch."""

    replicas: int = 1
    prefetch: int = 4
    pool: str = "prefork"
    concurrency: int = SLOTS


@dataclass(frozen=True)
class BareCopy(Contender):
    """The least that it takes to set a backlog aside. It runs no job."""

    def commands(self, stage: Stage) -> list[list[str]]:
        return [stage.bare("copy", overflow_queues(stage.name)[0])]


class Worker:
    """A running contender, whose memory is sampled whenever we wait for it."""

    def __init__(self, run: Run, fleet: Fleet) -> None:
        self.run, self.fleet = run, fleet
        self._memory: list[tuple[int, int]] = []

    def wait(self, what: str, condition: Callable[[], object], every: float = POLL) -> int:
        """Gives the time at which the condition was seen to hold."""
        deadline = time.monotonic() + PATIENCE
        while True:
            self.sample()
            if condition():
                return time.time_ns()
            if time.monotonic() > deadline:
                ready = self.run.servers.messages(self.run.stage.name)
                counts = f"{self.run.probe.started():,} jobs started, {ready:,} are in the queue"
                raise RunError(f"waited {PATIENCE} s for {what}; {counts}")
            time.sleep(every)

    def wait_until(self, moment: int) -> None:
        self.wait("the end of the timed part", lambda: time.time_ns() >= moment)

    def wait_for_first_job(self) -> int:
        """Gives the time at which it started."""
        self.wait("the first job", self.run.probe.started)
        return min(filter(None, self.run.probe.times))

    def wait_for_empty_queue(self) -> int:
        servers, queue = self.run.servers, self.run.stage.name
        return self.wait("the queue to empty", lambda: not servers.messages(queue), COUNT_EVERY)

    def sample(self, _: object = None) -> None:
        self._memory.append((time.time_ns(), self.fleet.own_memory()))

    def since_launch(self, moment: int) -> float:
        return (moment - self.fleet.launched_at) / SECOND

    def memory(self, began: int, ended: int) -> Figures:
        """leasehold's peak until a quarter of that time had passed, and its peak afterwards."""
        self.sample()
        quarter = began + (ended - began) // 4
        early = [size for at, size in self._memory if at <= quarter]
        late = [size for at, size in self._memory if at > quarter]
        if not isinstance(self.run.contender, SharedQueue) or not early:
            return {}
        return {"own_early": max(early) / MIB, "own_late": max(late) / MIB}

    def copies(self) -> Figures:
        """leasehold's counters so far, per message sent. One that it lacks gives no figure."""
        if not isinstance(self.run.contender, SharedQueue):
            return {}
        address = (LOOPBACK, self.run.contender.admin_port)
        with closing(http.client.HTTPConnection(*address, timeout=10)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        counters = {"copies": ("leasehold_jobs", 'outcome="deferred"')}
        if self.run.contender.ordered:
            counters["moves"] = ("leasehold_order_moves", "")
        figures = {}
        for figure, (name, label) in counters.items():
            if re.search(rf"\b{name}(_total)?\b", text):
                counts = re.findall(rf"^{name}_total\{{.*{label}.*\}} (\S+)$", text, re.M)
                figures[figure] = sum(map(float, counts)) / self.run.probe.jobs
        return figures


@contextmanager
def working(run: Run) -> Iterator[Worker]:
    """Runs the contender, stops it where it is, and checks that no job was lost or ran twice."""
    if isinstance(run.contender, SharedQueue):
        run = replace(run, contender=replace(run.contender, admin_port=free_port()))
    with run.workers() as fleet:
        yield Worker(run, fleet)
    if repeated := run.probe.repeated():
        raise RunError(f"jobs run twice: {repeated:,}")
    due = run.probe.jobs - run.probe.started()
    # A message that the broker is requeuing or taking out of a delay can be missed by one count.
    deadline = time.monotonic() + 10
    while (left := sum(map(run.servers.messages, job_queues(run.stage.name)))) != due:
        if time.monotonic() < deadline:
            time.sleep(COUNT_EVERY)
        elif left < due or not due:
            raise RunError(f"messages left: {left:,}, not {due:,}")
        else:
            # A worker that is stopped between a copy and its ack leaves both messages.
            print(f"note: {left:,} messages are left for {due:,} jobs", file=sys.stderr)
            break


def send(run: Run, jobs: range, ms: int, tenant: str | None = None, *flags: str) -> Probe:
    """Publishes these jobs, each for a tenant of its own unless one is named.

    The result says when each left, if the flags set a rate.
    """
    sent = new_probe(run.stage.folder / "sent", jobs.stop)
    plan = [f"--first={jobs.start}", f"--jobs={len(jobs)}", f"--cold-ms={ms}", "--tenants"]
    plan += [f"--envelope={run.contender.envelope}", *([f"--key={tenant}"] if tenant else [])]
    command = run.stage.bare("publish", *plan, *flags)
    subprocess.run(command, env={"BENCH_PROBE": sent.path}, check=True)
    return sent


def in_turn(counts: list[int]) -> list[range]:
    """Consecutive places in the probe, so many at a time."""
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def starts(run: Run, jobs: range) -> list[int]:
    """A job that has not started has 0."""
    return run.probe.times[jobs.start : jobs.stop].tolist()


def sets_aside(run: Run) -> bool:
    contender = run.contender
    return isinstance(contender, SharedQueue) and (contender.is_fair or bool(contender.limit))


def rate(run: Run, began: int, ended: int) -> float:
    return SECOND * sum(began <= start < ended for start in run.probe.times) / (ended - began)


def bare_copy(run: Run) -> Figures:
    """From launch until the last copy is confirmed."""
    send(run, range(run.probe.jobs), JOB_MS, "big")
    with run.workers() as fleet:
        run.await_end(fleet)
    queues = (run.stage.name, overflow_queues(run.stage.name)[0])
    if (counts := [run.servers.messages(queue) for queue in queues]) != [0, run.probe.jobs]:
        raise RunError(f"the messages left, and those copied, are {counts}")
    return {"set_aside": (max(run.probe.times) - fleet.launched_at) / SECOND}


def backlog(run: Run) -> Figures:
    """Small tenants' jobs stand behind a big tenant's, and more of them come later."""
    if isinstance(run.contender, BareCopy):
        return bare_copy(run)
    big, small, later = in_turn([run.probe.jobs, SMALL_JOBS, LATER_JOBS])
    run = replace(run, probe=new_probe(run.stage.folder / "all", later.stop))
    # A limit halves the big tenant's speed on purpose, so its last job is not waited for.
    runs_to_end = not (isinstance(run.contender, SharedQueue) and run.contender.limit)
    send(run, big, JOB_MS, "big")
    send(run, small, JOB_MS)
    with working(run) as worker:
        if sets_aside(run):
            worker.wait("the small tenants", lambda: all(starts(run, small)))
            worker.wait_for_empty_queue()
        else:
            run.await_jobs(worker.fleet, int(WARM_UP * len(big)))
        sent = send(run, later, JOB_MS, None, f"--rate={LATER_RATE}")
        worker.wait("the later jobs", lambda: all(starts(run, later)))
        if runs_to_end:
            run.await_end(worker.fleet)
        copies = worker.copies()
    if all(starts(run, big)) and max(starts(run, big)) < sent.times[later[-1]]:
        print("note: the backlog ended before the last small job was sent", file=sys.stderr)
    waits = [(run.probe.times[n] - sent.times[n]) / NS_PER_MS for n in later]
    figures = {
        "last_small": worker.since_launch(max(starts(run, small))),
        "later_median": statistics.median(waits),
        "later_worst": max(waits),
    }
    if runs_to_end:
        figures["last_big"] = worker.since_launch(max(starts(run, big)))
    return figures | copies


def shares(run: Run) -> Figures:
    """Each tenant's part of the time that handlers ran, while all five had jobs waiting."""
    scale = run.probe.jobs / SHARES_JOBS
    counts = [max(1, int(scale * (200_000 // ms))) for ms in SHARES_MS[1:]]
    tenants = dict(zip(SHARES_MS, in_turn([run.probe.jobs - sum(counts), *counts]), strict=True))
    # A sleep of 5 ms takes about 6, so the time is measured and not taken from the payload.
    ends = new_probe(run.stage.folder / "ends", run.probe.jobs)
    run = replace(run, ends=ends)
    for ms, jobs in tenants.items():
        send(run, jobs, ms, f"takes-{ms}")

    def all_have_started() -> bool:
        return all(any(run.probe.runs[each.start : each.stop]) for each in tenants.values())

    with working(run) as worker:
        began = worker.wait_for_first_job()
        if sets_aside(run):
            began = worker.wait("a job of each tenant", all_have_started, COUNT_EVERY)
        ended = began + int(scale * SHARES_SECONDS * SECOND)
        worker.wait_until(ended)
        copies = worker.copies()
    if ends.started() != run.probe.started():
        raise RunError("not every job noted its end; was the worker built from this source?")
    busy = {}
    for ms, jobs in tenants.items():
        if all(0 < start < ended for start in starts(run, jobs)):
            raise RunError(f"the tenant with jobs of {ms} ms ran out of them; raise --scale")
        spans = (min(ends.times[n], ended) - max(run.probe.times[n], began) for n in jobs)
        busy[ms] = sum(span for span in spans if span > 0)
    if not (total := sum(busy.values())):
        raise RunError("no job ran in the timed part")
    figures = {f"share_{ms}": 100 * spent / total for ms, spent in busy.items()}
    off_equal = max(abs(len(busy) * share - 100) for share in figures.values())
    return figures | {"off_equal": off_equal} | copies


def many_tenants(run: Run) -> Figures:
    """The rate from the end of the warm-up to the last job's start."""
    send(run, range(run.probe.jobs), 0)
    with working(run) as worker:
        run.await_end(worker.fleet, watch=worker.sample)
        times = sorted(run.probe.times)
        costs = worker.memory(times[0], times[-1]) | worker.copies()
    return {"rate": rate(run, times[int(WARM_UP * len(times))], times[-1])} | costs


def huge_backlog(run: Run) -> Figures:
    """The rate from the first job until some seconds after the backlog is set aside."""
    send(run, range(run.probe.jobs), JOB_MS, "big")
    figures = {}
    with working(run) as worker:
        began = worker.wait_for_first_job()
        ended = began + SECONDS_WITHOUT_FAIRNESS * SECOND
        if sets_aside(run):
            emptied = worker.wait_for_empty_queue()
            figures["set_aside"] = worker.since_launch(emptied)
            ended = emptied + SECONDS_AFTER_SETTING_ASIDE * SECOND
        # A run that is scaled down ends before its jobs can run out.
        ended = min(ended, began + int(run.probe.jobs * JOB_MS * NS_PER_MS / SLOTS))
        worker.wait_until(ended)
        figures |= worker.memory(began, ended) | worker.copies()
    return {"rate": rate(run, began, ended)} | figures


def key_by_key(run: Run) -> Figures:
    """The rate from the first job on, although each key's jobs stand behind all of the last's."""
    jobs = run.probe.jobs
    keys = in_turn([len(range(n, jobs, KEYS)) for n in range(KEYS)])
    for n, each in enumerate(keys):
        send(run, each, ORDERED_MS, f"key:{n}")
    with working(run) as worker:
        began = worker.wait_for_first_job()
        ended = began + ORDERED_SECONDS * SECOND * jobs // ORDERED_JOBS
        worker.wait_until(ended)
        copies = worker.copies()
        worker.wait("a job of each key", lambda: all(any(starts(run, each)) for each in keys))
    for n, each in enumerate(keys):
        times = starts(run, each)
        ran = sorted(filter(None, times))
        if times[: len(ran)] != ran:
            raise RunError(f"the jobs of key {n} ran out of order")
    measured = rate(run, began, ended)
    return {
        "rate": measured,
        "of_allowed": 100 * measured / (KEYS * 1000 / ORDERED_MS),
        "all_keys": worker.since_launch(max(run.probe.times[each.start] for each in keys)),
    } | copies
