"""The ways to measure a run. Each treats every contender alike, and checks the totals."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from benches.fleet import Fleet, RunError
from benches.relay import round_trip_ms
from benches.run import POLL, SETTLE, Run, new_probe
from rig.waiting import wait_for

Figures = dict[str, float]

MIB = 2**20
NS_PER_MS = 1e6
WARM_UP = 0.1  # The share of a run's jobs that is not timed.
LIGHT_RATE = 200
IDLE_SECONDS = 1
# Redis shrinks its table of keys in the background, once they have been deleted.
SHRINK_SECONDS = 1


def drain(run: Run) -> Figures:
    """Jobs a second, and their cost, from the end of the warm-up to the last job's start."""
    own: list[int] = []
    run.publish()
    with run.workers() as fleet:
        run.await_consumers(fleet)
        run.await_jobs(fleet, int(WARM_UP * run.probe.jobs))
        fleet.find_children()
        began, before = time.time_ns(), cpu_seconds(run, fleet)
        run.await_end(fleet, watch=lambda _: own.append(fleet.own_memory()))
        own.append(fleet.own_memory())
        after, peaks = cpu_seconds(run, fleet), fleet.peaks()
    run.check_totals()
    timed = [start for start in run.probe.times if start > began]
    if not timed:
        raise RunError("every job had started by the end of the warm-up; raise --scale")
    cpu = {name: 1e6 * (after[name] - before[name]) / len(timed) for name in after}
    sizes = {"peak": sum(peaks) / MIB, "process_peak": max(peaks) / MIB, "own": max(own) / MIB}
    return {"rate": len(timed) / ((max(timed) - began) / 1e9), **cpu, **sizes}


def drain_through_relay(run: Run) -> Figures:
    """As `drain`, with the round trip that the relay was seen to add just before."""
    added = round_trip_ms(run.stage.redis_url) - round_trip_ms(run.servers.redis_url)
    return drain(run) | {"round_trip": added}


def cpu_seconds(run: Run, fleet: Fleet) -> Figures:
    spent = {"worker_cpu": fleet.cpu(), "broker_cpu": run.servers.broker_cpu()}
    return spent | ({"redis_cpu": run.servers.redis_cpu()} if run.load.locked else {})


def burst(run: Run) -> Figures:
    """From the sending of all jobs to an idle worker, to the end of the last."""
    ends = new_probe(run.stage.folder / "ends", run.probe.jobs)
    run = replace(run, ends=ends)
    with run.workers() as fleet:
        run.await_consumers(fleet)
        time.sleep(IDLE_SECONDS)
        fleet.find_children()
        sent_at = time.time_ns()
        run.publish()
        wait_for("every job to end", lambda: ends.started() == ends.jobs, every=POLL)
        time.sleep(SETTLE)
        peaks = fleet.peaks()
    run.check_totals()
    return {"last_end": (max(ends.times) - sent_at) / NS_PER_MS, "process_peak": max(peaks) / MIB}


def last_cold_job(run: Run) -> Figures:
    run.publish()
    with run.workers() as fleet:
        run.await_end(fleet)
    run.check_totals()
    starts = run.probe.times
    last_cold = max(start for n, start in enumerate(starts) if not run.load.is_hot(n))
    return {
        "last_cold": (last_cold - min(starts)) / NS_PER_MS,
        "last_job": (max(starts) - min(starts)) / NS_PER_MS,
    }


def latency(run: Run) -> Figures:
    """From just before a publish to the job's start, with its lock held and its state read."""
    with run.workers() as fleet:
        run.await_consumers(fleet)
        sent = run.publish(rate=LIGHT_RATE)
        run.await_end(fleet)
    run.check_totals()
    return waits(sent.times, run.probe.times)


def waits(sent: Sequence[int], started: Sequence[int]) -> Figures:
    """The percentiles of the time from each job's sending to its start, less the warm-up."""
    times = [(end - start) / NS_PER_MS for start, end in zip(sent, started, strict=True)]
    timed = times[int(WARM_UP * len(times)) :]
    percentiles = statistics.quantiles(timed, n=100, method="inclusive")
    return {"p50": percentiles[49], "p99": percentiles[98]}


def start_up(run: Run) -> Figures:
    """From launch to the first job, and the memory held when idle after it."""
    with run.workers() as fleet:
        # An untimed start, for the contender to declare its other queues.
        run.await_consumers(fleet)
        time.sleep(0.3)
    run.publish()
    with run.workers() as fleet:
        run.await_end(fleet)
        time.sleep(IDLE_SECONDS)
        fleet.find_children()
        idle, own = fleet.memory(), fleet.own_memory()
    run.check_totals()
    first_job = (min(run.probe.times) - fleet.launched_at) / NS_PER_MS
    return {"first_job": first_job, "idle": idle / MIB, "own": own / MIB}


def memory(run: Run) -> Figures:
    """The daemon's peak over a long run and over its first tenth, and what Redis keeps."""
    jobs, redis_before = run.probe.jobs, run.servers.redis_bytes()
    samples: list[tuple[int, int]] = []
    run.publish()
    with run.workers() as fleet:
        run.await_end(fleet, watch=lambda started: samples.append((started, fleet.memory())))
        samples.append((jobs, fleet.memory()))
        peak = max(sum(fleet.peaks()), *(size for _, size in samples))
        run.await_safe_acks()
    run.check_totals()
    early = max(size for started, size in samples if started <= jobs / 10)
    return {"early_peak": early / MIB, "peak": peak / MIB} | record_size(run, redis_before)


def records(run: Run) -> Figures:
    """Only what Redis keeps."""
    redis_before = run.servers.redis_bytes()
    run.publish()
    with run.workers() as fleet:
        run.await_end(fleet)
        run.await_safe_acks()
    run.check_totals()
    return record_size(run, redis_before)


def record_size(run: Run, redis_before: int) -> Figures:
    """The check of the totals has deleted the state, so what is left is the record of each job."""
    time.sleep(SHRINK_SECONDS)
    return {"record": (run.servers.redis_bytes() - redis_before) / run.probe.jobs}
