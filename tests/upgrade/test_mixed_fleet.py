"""Replicas of this build and of the last release share keys and a queue, and stay exact.

The handler and the checker are the chaos run's. scripts/test-upgrade builds the release.
"""

import itertools
import json
import math
import os
import random
import time
from collections.abc import Iterable
from pathlib import Path

import pika
import pytest

from chaos import checker, workload
from chaos.commits import Commits
from chaos.history import DeadLetter, History, Job, Run, read_runs
from chaos.workload import GROUPED
from rig import BINARY, Daemon, Rig, wait_for

OLD, NEW = "old", "new"
HOT = "account:hot"
ACCOUNTS = [f"account:{number}" for number in range(5)]
RUNNING_LIMIT = 3
PATIENCE = 120


class Fleet:
    def __init__(self, rig: Rig) -> None:
        if "LEASEHOLD_RELEASED_BIN" not in os.environ:
            pytest.fail("LEASEHOLD_RELEASED_BIN is not set: use scripts/test-upgrade", False)
        self.rig = rig
        self.history = History()
        self._binaries = {OLD: Path(os.environ["LEASEHOLD_RELEASED_BIN"]), NEW: BINARY}
        self._versions: dict[int, str] = {}
        self._log = rig.folder / "runs.jsonl"
        self._log.touch()

    def start(self, version: str) -> Daemon:
        """Every window has room for all jobs, so the broker deals them to the replicas in turn."""
        jobs = {
            name: job | {"queue": self.rig.queue}
            for name, job in workload.config(self._log)["jobs"].items()
        }
        jobs["limited"] = jobs["transfer"] | {
            "type": "limited",
            "limit": {"running": RUNNING_LIMIT},
        }
        if version == OLD:
            del jobs[GROUPED]["commit"]
        config = self.rig.config(
            jobs=jobs | {"work": None},
            queues={self.rig.queue: {"prefetch": 1000}},
            locks={"lease": "2s"},
        )
        daemon = self.rig.start(config, binary=self._binaries[version])
        self._versions[daemon.process.pid] = version
        return daemon

    def send(self, jobs: Iterable[tuple[str, workload.Payload]]) -> None:
        """In one transaction, so that they all come at once."""
        known = {job.id: job for job in self.history.jobs}
        with self.rig.amqp.channel() as channel:
            channel.tx_select()
            for kind, payload in jobs:
                follow_up = payload.get("follow_up", {}).get("payload", {}).get("id")
                job = Job(payload["id"], time.monotonic(), True, payload.get("dies"), follow_up)
                known.setdefault(job.id, job)
                properties = pika.BasicProperties(delivery_mode=2, type=kind)
                channel.basic_publish("", self.rig.queue, json.dumps(payload), properties)
            channel.tx_commit()
        self.history.jobs = list(known.values())

    def send_in_bursts(self, jobs: list[tuple[str, workload.Payload]], bursts: int) -> None:
        """Each after the last is done, so that the work changes hands at least that often.

        All the old replica's jobs stand in Redis's line, so one burst may change hands only once.
        """
        size = math.ceil(len(jobs) / bursts)
        for start in range(0, len(jobs), size):
            self.send(jobs[start : start + size])
            wait_for("the burst to be done", self._is_done, PATIENCE, every=0.1)

    def _is_done(self) -> bool:
        rig, history = self.rig, self.history
        for letter in rig.amqp.take(rig.dead_queue, rig.amqp.depth(rig.dead_queue)):
            why = (letter.headers[f"leasehold-{part}"] for part in ("reason", "attempts", "error"))
            history.dead.append(DeadLetter(letter.payload["id"], *why))
        if rig.amqp.depth(rig.queue) or any(d.metric("held_bytes") for d in self._running()):
            return False
        prefix = f"{{{rig.namespace}}}:state:"
        keys = list(rig.redis.scan_iter(f"{prefix}*", count=10_000))
        values = zip(keys, rig.redis.mget(keys), strict=True)
        history.state = {key.removeprefix(prefix): json.loads(value) for key, value in values}
        history.runs = read_runs(self._log)
        return not any(checker.no_job_is_lost(history, Commits(history)))

    def _running(self) -> list[Daemon]:
        return [daemon for daemon in self.rig.daemons if daemon.is_running()]

    def finish(self) -> list[Run]:
        """Checks every promise once the work is done, and gives the committed runs in order."""
        wait_for("every job to be done or dead", self._is_done, PATIENCE, every=0.3)
        assert {daemon.stop() for daemon in self._running()} == {0}
        self._is_done()
        assert checker.check(self.history) == {}
        wait_for("no lock to be left", lambda: not self.rig.cli_json("lock", "list", "--json"))
        return sorted(Commits(self.history).binding, key=lambda run: run.began)

    def hand_overs(self, runs: Iterable[Run]) -> int:
        """How often a run of one version followed a run of the other."""
        versions = [self._versions[run.daemon] for run in runs]
        return sum(first != second for first, second in itertools.pairwise(versions))


@pytest.fixture
def fleet(rig: Rig) -> Fleet:
    return Fleet(rig)


def job(kind: str, name: object, change: dict[str, int], read=(), work=0.002):
    keys = {"write": list(change), "read": list(read)}
    return kind, {"id": f"{kind}-{name}", "change": change, "work": work, **keys}


def on_the_hot_key(kind: str, count: int):
    return [job(kind, n, {"count": 1}) for n in range(count)]


@pytest.mark.parametrize("kind", ["transfer", GROUPED])
def test_a_hot_key_passes_between_the_versions(fleet: Fleet, kind):
    for version in (OLD, NEW):
        fleet.start(version)

    fleet.send_in_bursts(on_the_hot_key(kind, 500), 10)

    assert fleet.hand_overs(fleet.finish()) >= 6
    assert fleet.rig.state("count")["balance"] == 500


@pytest.mark.parametrize("kind", ["transfer", GROUPED])
def test_jobs_with_several_keys_and_their_readers_exclude_each_other(fleet: Fleet, kind):
    for version in (OLD, NEW, NEW):
        fleet.start(version)
    rng = random.Random(1)

    def mixed():
        for n in range(400):
            first, second = rng.sample(ACCOUNTS, 2)
            yield job(kind, n, {HOT if n % 3 else first: -n, second: n})
            if n % 20 == 0:
                yield job("optimistic", n, {first: -1, second: 1})
                for reader in range(3):
                    yield job("audit", (n, reader), {f"audits:{reader}": 1}, [HOT, *ACCOUNTS], 0.01)

    fleet.send_in_bursts(list(mixed()), 4)

    runs = fleet.finish()
    for name in (kind, "audit"):
        assert fleet.hand_overs(run for run in runs if run.job == name) >= 2


def test_a_limit_counts_the_jobs_of_both_versions(fleet: Fleet):
    for version in (OLD, NEW):
        fleet.start(version)

    fleet.send_in_bursts([job("limited", n, {f"own:{n}": 1}, work=0.03) for n in range(200)], 10)

    runs = fleet.finish()
    at_once = [sum(other.began <= run.began < other.ended for other in runs) for run in runs]
    assert max(at_once) == RUNNING_LIMIT
    assert fleet.hand_overs(runs) >= 6


@pytest.mark.parametrize("kind", ["transfer", GROUPED])
def test_copies_that_reach_both_versions_at_once_commit_once(fleet: Fleet, kind):
    daemons = [fleet.start(version) for version in (OLD, NEW)]
    # Copies of one id with different keys are kept apart by nothing but that id.
    unlike = [job(kind, f"unlike-{n}", {f"own:{n}:{copy}": 1}) for n in range(60) for copy in "abc"]

    fleet.send([*unlike, *(copy for each in on_the_hot_key(kind, 150) for copy in [each] * 3)])

    wait_for(
        "the duplicates", lambda: sum(d.settled("duplicate") for d in daemons) >= 420, PATIENCE
    )
    assert all(daemon.settled("duplicate") for daemon in daemons)
    assert len(fleet.finish()) == 210


@pytest.mark.parametrize("kind", ["transfer", GROUPED])
@pytest.mark.parametrize("versions", [(OLD, NEW), (NEW, OLD)], ids=["upgrade", "rollback"])
def test_each_version_knows_the_jobs_that_the_other_has_done(fleet: Fleet, kind, versions):
    jobs = on_the_hot_key(kind, 50) + [job(kind, f"own-{n}", {f"own:{n}": 1}) for n in range(50)]
    first = fleet.start(versions[0])
    fleet.send(jobs)
    first.wait_settled("done", 100)
    assert first.stop() == 0

    second = fleet.start(versions[1])
    fleet.send([*jobs, job(kind, "further", {"count": 1})])

    second.wait_settled("duplicate", 100)
    assert fleet.hand_overs(fleet.finish()) == 1


def test_a_rolling_replacement_under_load_survives_a_kill_of_each_version(fleet: Fleet):
    stream = workload.jobs(seed=1)

    def keep_busy(daemon: Daemon) -> None:
        before = daemon.settled("done")
        fleet.send(itertools.islice(stream, 100))
        wait_for("it to do jobs", lambda: daemon.settled("done") >= before + 5, PATIENCE)

    first, second = fleet.start(OLD), fleet.start(OLD)
    keep_busy(first)
    third = fleet.start(NEW)
    keep_busy(third)
    assert first.stop() == 0
    keep_busy(second)
    fourth = fleet.start(NEW)
    keep_busy(third)
    third.kill()
    keep_busy(second)
    second.kill()
    keep_busy(fourth)

    assert fleet.hand_overs(fleet.finish()) >= 6
