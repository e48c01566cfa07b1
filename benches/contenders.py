"""Who is measured, and with which settings."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import tomli_w

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ROOT / "target/bench/release"
JOB = "work"
CELERY_ALONE = ("--without-gossip", "--without-mingle", "--without-heartbeat")


@dataclass(frozen=True)
class Stage:
    """Where one run takes place. `name` is its queue and its namespace."""

    name: str
    folder: Path
    amqp_url: str
    redis_url: str
    locked: bool
    transfers: bool
    counts: bool
    only_payees: bool

    @property
    def prefix(self) -> str:
        return f"{{{self.name}}}:"

    def bare(self, *arguments: object) -> list[str]:
        return [str(PROGRAMS / "bench-bare"), self.amqp_url, self.name, *map(str, arguments)]


@dataclass(frozen=True)
class Contender:
    envelope: ClassVar[str] = "plain"
    #: Consumers of the queue, each a process.
    replicas: int = 1
    #: Gives it a Redis of its own, with one replica on this machine.
    has_redis_replica: bool = False

    def commands(self, stage: Stage) -> list[list[str]]:
        raise NotImplementedError

    def consumed_queue(self, stage: Stage) -> str:
        return stage.name

    def environment(self, stage: Stage) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class Leasehold(Contender):
    """The default config, but for the handler and what the fields below change."""

    python: bool = False
    grouped: bool = False
    ordered: bool = False
    #: The size of its batches.
    batch: int | None = None
    #: The job's `id` template, in place of the default id.
    id: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: Settings by dotted key, and a command to run the daemon under: both for experiments.
    overrides: dict[str, str] = field(default_factory=dict)
    wrapper: tuple[str, ...] = ()

    def commands(self, stage: Stage) -> list[list[str]]:
        job: dict[str, Any] = {"queue": stage.name}
        config = self.settings | {
            "namespace": stage.name,
            "amqp": {"url": stage.amqp_url},
            "admin": {"listen": "127.0.0.1:0"},
            "jobs": {JOB: job},
        }
        if stage.locked:
            config["redis"] = {"url": stage.redis_url}
            job["write"] = ["${payload.key}", *(["${payload.to}"] if stage.transfers else [])]
        if stage.only_payees:
            job["write"] = ["${payload.to}"]
        if self.ordered:
            config["queues"] = {stage.name: {"ordered": True}}
        if self.grouped:
            job["commit"] = "grouped"
        if self.id:
            job["id"] = self.id
        if self.batch:
            job["batch"] = {"size": self.batch}
        if self.python:
            command = [sys.executable, "-m", "benches.workers.leasehold_handler"]
            job["handler"] = {
                "kind": "process",
                "command": command,
                "processes": 2,
                "in_flight": 32,
            }
        self.adapt(stage, config)
        path = stage.folder / "leasehold.toml"
        path.write_text(tomli_w.dumps(config))
        daemon = [*self.wrapper, str(PROGRAMS / "bench-leasehold"), "run", "--config", str(path)]
        return [daemon] * self.replicas

    def consumed_queue(self, stage: Stage) -> str:
        return f"{stage.name}.ordered" if self.ordered else stage.name

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        """For a subclass to change the config."""

    def environment(self, stage: Stage) -> dict[str, str]:
        variables = (
            {} if self.python else {"BENCH_RUST_HANDLER": "batches" if self.batch else "jobs"}
        )
        for key, value in self.overrides.items():
            path = key.replace("queue.", f"queues.{stage.name}.").replace("job.", f"jobs.{JOB}.")
            variables["LEASEHOLD__" + path.replace(".", "__").upper()] = value
        return variables


@dataclass(frozen=True)
class PythonPeer(Contender):
    replicas: int = 2
    prefetch: int = 256
    #: For Dramatiq. Celery's solo pool has one.
    threads: int = 1
    #: Seconds between tries for a busy lock.
    lock_poll: float = 0.01
    #: "requeue" sends a job whose lock is busy to the back of the queue.
    when_busy: Literal["wait", "requeue"] = "wait"

    def environment(self, stage: Stage) -> dict[str, str]:
        return {
            "BENCH_AMQP_URL": stage.amqp_url,
            "BENCH_REDIS_URL": stage.redis_url,
            "BENCH_QUEUE": stage.name,
            "BENCH_PREFIX": stage.prefix,
            "BENCH_LOCKED": "yes" if stage.locked else "no",
            "BENCH_COUNTS": "yes" if stage.counts else "no",
            "BENCH_LOCK_POLL": str(self.lock_poll),
            "BENCH_WHEN_BUSY": self.when_busy,
        }


@dataclass(frozen=True)
class Celery(PythonPeer):
    envelope = "celery"
    pool: str = "solo"
    concurrency: int = 1

    def commands(self, stage: Stage) -> list[list[str]]:
        worker = [sys.executable, "-m", "celery", "--quiet", "--app=benches.workers.celery_app"]
        worker += ["worker", f"--pool={self.pool}", f"--concurrency={self.concurrency}"]
        worker += ["--loglevel=warning", *CELERY_ALONE]
        return [[*worker, f"--prefetch-multiplier={self.prefetch}"]] * self.replicas

    def environment(self, stage: Stage) -> dict[str, str]:
        # Celery has a faster kind of stack for the running task, which greenlets cannot use.
        faster = {} if self.pool == "gevent" else {"USE_FAST_LOCALS": "yes"}
        return super().environment(stage) | faster


@dataclass(frozen=True)
class LeaseholdCelery(Leasehold):
    """Celery's own task and app, under the keys that `leasehold init --celery` writes."""

    envelope = "celery"
    python: bool = True
    sends_events: bool = False
    #: With a pool of threads or greenlets, one process runs so many tasks at once.
    pool: str | None = None
    concurrency: int = 1

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        config["queues"] = {stage.name: {"type_from": "${headers.task}", "answer": False}}
        job = config["jobs"][JOB]
        handler = job["handler"]
        handler["command"][2:] = ["leasehold.celery", "benches.workers.celery_app", *CELERY_ALONE]
        if self.sends_events:
            handler["command"].append("--task-events")
        if self.pool:
            handler["command"].append(f"--pool={self.pool}")
            handler |= {"processes": 1, "in_flight": self.concurrency, "monitor": "child"}
            config["pool"] = {"concurrency": self.concurrency}
        job |= {
            "type": JOB,
            "id": "${headers.id ?? properties.message_id}:${headers.retries ?? '0'}"
            ":${headers.replaced_task_nesting ?? '0'}",
            "remember": "0s",
            "run_at": "${headers.eta}",
            "write": ["${payload[0][0].key}"] if stage.locked else [],
        }

    def environment(self, stage: Stage) -> dict[str, str]:
        # The task takes no lock of its own.
        own = {"BENCH_LOCKED": "no", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'python'}"}
        return super().environment(stage) | Celery().environment(stage) | own


@dataclass(frozen=True)
class Dramatiq(PythonPeer):
    envelope = "dramatiq"

    def commands(self, stage: Stage) -> list[list[str]]:
        size = [f"--processes={self.replicas}", f"--threads={self.threads}"]
        return [[sys.executable, "-m", "dramatiq", "benches.workers.dramatiq_app", *size]]

    def environment(self, stage: Stage) -> dict[str, str]:
        # The timeout is how often an idle thread looks for a stop; it only shortens the exit.
        own = {"dramatiq_queue_prefetch": str(self.prefetch), "dramatiq_worker_timeout": "200"}
        return super().environment(stage) | own


@dataclass(frozen=True)
class Apalis(Contender):
    def commands(self, stage: Stage) -> list[list[str]]:
        return [[str(PROGRAMS / "bench-apalis"), stage.amqp_url, stage.name]] * self.replicas


@dataclass(frozen=True)
class Bare(Contender):
    """The two-call loop for locked jobs, and otherwise the batched-ack loop."""

    pool: int = 64

    def commands(self, stage: Stage) -> list[list[str]]:
        redis = [f"--redis-url={stage.redis_url}", f"--prefix={stage.prefix}"]
        loop = ["two-call", *redis, f"--pool={self.pool}"] if stage.locked else ["batched-ack"]
        return [stage.bare(*loop)] * self.replicas


def plain_environment() -> dict[str, str]:
    """Ours, without what would change a contender's settings."""
    settings = ("LEASEHOLD_", "OTEL_", "CELERY_", "dramatiq_", "BENCH_", "RUST_LOG", "PYTHON")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    return kept | {"PYTHONPATH": str(ROOT)}
