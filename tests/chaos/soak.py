"""Puts one daemon through many jobs and reconnects, and checks that what it uses levels off."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from chaos.levels import TOLERANCES, Sample, quarters, still_growing
from chaos.processes import children
from chaos.workspace import workspace
from rig import BINARY, Config, Daemon, Proxy, RabbitMQ, Redis, wait_for
from rig.daemon import environment, write_config

COUNTERS = 200
# In seconds. Nothing that a job leaves in Redis is needed for longer, once its ack is safe.
REMEMBER = 60
ROUND_TIMEOUT = 300
# Fewer leave no room for a warm-up and a trend.
MIN_RECONNECTS = 8


def config(amqp_url: str, redis_url: str) -> Config:
    command = [sys.executable, "-IS", str(Path(__file__).with_name("soak_handler.py"))]
    count = {
        "queue": "soak",
        "id": "${payload.id}",
        "write": ["counter:${payload.counter}"],
        # A key that never comes again shows up whatever is kept per key.
        "read": ["item:${payload.id}"],
        "remember": f"{REMEMBER}s",
        "retry": {"delay": "100ms"},
        # Children are replaced as it goes, so that whatever is kept per child shows up too.
        "handler": {
            "kind": "process",
            "command": command,
            "processes": 2,
            "in_flight": 32,
            "max_jobs": 2000,
        },
    }
    return {
        "namespace": "soak",
        "amqp": {"url": amqp_url},
        "redis": {"url": redis_url},
        "admin": {"listen": "127.0.0.1:0"},
        "log": {"format": "json"},
        "jobs": {"count": count},
    }


class Soak:
    """Works in rounds: a batch of jobs, a cut link in the midst of it, and a sample at rest."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        redis = stack.enter_context(Redis(folder / "redis"))
        rabbitmq = stack.enter_context(RabbitMQ(folder / "rabbitmq"))
        self._links = [stack.enter_context(Proxy(server.url)) for server in (rabbitmq, redis)]
        proxied = write_config(folder / "daemon.toml", config(*(link.url for link in self._links)))
        self._direct = write_config(folder / "producer.toml", config(rabbitmq.url, redis.url))
        self._redis = redis.client()
        self.daemon = stack.enter_context(Daemon(proxied, folder / "daemon.log"))
        self.daemon.wait_ready()
        # When each round ended, and its jobs.
        self._rounds: list[tuple[float, range]] = []
        self.unsafe_ack_receipts = 0

    def counted(self) -> int:
        counters = self._redis.mget(f"{{soak}}:state:counter:{n}" for n in range(COUNTERS))
        return sum(int(count or 0) for count in counters)

    def reconnects(self) -> int:
        return int(self.daemon.metric("reconnects_total"))

    def play_round(self, jobs: range) -> Sample:
        payloads = ({"id": n, "counter": n % COUNTERS, "failures": int(n % 199 == 0)} for n in jobs)
        batch = self._direct.with_name("batch.jsonl")
        batch.write_text("".join(f"{json.dumps(payload)}\n" for payload in payloads))
        command: list[str | Path] = [BINARY, "enqueue", "count", "--config", self._direct]
        with (
            batch.open() as lines,
            batch.with_name("producer.log").open("a") as log,
            subprocess.Popen(
                command, stdin=lines, stdout=log, stderr=log, env=environment()
            ) as producer,
        ):
            self._wait_counted(jobs[len(jobs) // 3])
            before = self.reconnects()
            self._links[len(self._rounds) % 2].cut()
            wait_for("a reconnect", lambda: self.reconnects() > before and self.daemon.is_ready())
        if producer.returncode != 0:
            raise subprocess.CalledProcessError(producer.returncode, command)
        self._wait_counted(jobs.stop)
        wait_for("the daemon to rest", lambda: self.daemon.metric("held_bytes") == 0, ROUND_TIMEOUT)
        self._rounds.append((time.monotonic(), jobs))
        self._take_out_receipts_of_unsafe_acks()
        return self._sample()

    def _take_out_receipts_of_unsafe_acks(self) -> None:
        """Counts and deletes what a cut has left for a year, so that any other leftover shows."""
        receipts = [str(text).split() for text in self._redis.zrange("{soak}:receipts", 0, -1)]
        # A receipt's first two words are its lineage, and its last word is its kind.
        ended = {tuple(words[:2]) for words in receipts if words[-1] == "ended"}
        if left := [" ".join(words) for words in receipts if tuple(words[:2]) in ended]:
            self.unsafe_ack_receipts += self._redis.zrem("{soak}:receipts", *left)

    def _wait_counted(self, count: int) -> None:
        wait_for(f"{count} jobs to be done", lambda: self.counted() >= count, ROUND_TIMEOUT)

    def _sample(self) -> Sample:
        pid = self.daemon.process.pid
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = {name: value.split() for name, _, value in (x.partition(":") for x in lines)}
        # How many records have yet to be swept depends on the pace, so only those beyond one for
        # each recent job count. A sweep takes a while to come round.
        horizon = time.monotonic() - 1.5 * REMEMBER
        recent = sum(len(jobs) for ended, jobs in self._rounds if ended > horizon)
        records = sum(map(self._redis.hlen, self._redis.keys("{soak}:records:*")))
        notes = self._redis.zcard("{soak}:receipts") + self._redis.zcard("{soak}:expiries")
        return {
            "memory (KiB)": int(status["VmRSS"][0]),
            "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
            "threads": int(status["Threads"][0]),
            "children": len(children(pid)),
            "Redis keys": self._redis.dbsize(),
            "overdue records": max(records + notes - recent, 0),
        }


def batches(jobs: int, rounds: int) -> Iterator[range]:
    return (range(jobs * n // rounds, jobs * (n + 1) // rounds) for n in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--reconnects", type=int, default=200, help="default: 200")
    arguments = parser.parse_args()
    jobs, rounds = arguments.jobs, arguments.reconnects
    if rounds < MIN_RECONNECTS or jobs < COUNTERS * rounds:
        parser.error(f"give at least {MIN_RECONNECTS} reconnects, and {COUNTERS} jobs for each")

    with workspace("soak") as folder, ExitStack() as stack:
        soak, began = Soak(folder, stack), time.monotonic()
        progress = tqdm(batches(jobs, rounds), total=rounds, unit="round", disable=None)
        samples = [soak.play_round(batch) for batch in progress]
        (folder / "samples.json").write_text(json.dumps(samples))

        counted, seconds = soak.counted(), time.monotonic() - began
        print(f"{counted:,} jobs and {soak.reconnects()} reconnects in {seconds:.0f} s")
        print(f"the cuts left {soak.unsafe_ack_receipts:,} receipts of acks that were not yet safe")
        print(f"{'median of quarter':20}", *(f"{n:9}" for n in range(1, 5)))
        for measure in TOLERANCES:
            print(f"{measure:20}", *(f"{value:9,.0f}" for value in quarters(samples, measure)))
        problems = list(still_growing(samples))
        if counted != jobs:
            problems.append(f"{jobs:,} jobs counted to {counted:,}")
        if code := soak.daemon.stop():
            problems.append(f"the daemon exited with {code}")
        if problems:
            sys.exit("\n".join(problems))
    print("everything levelled off")


if __name__ == "__main__":
    main()
