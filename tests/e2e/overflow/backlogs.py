"""A narrow replica, and backlogs that it has to set aside."""

from collections.abc import Iterable

from rig import Config, Daemon, Rig, wait_for
from rig.rig import merged

SLOTS, PREFETCH, BACKLOG = 2, 16, 200
SMALL = ["small 1", "small 2", "small 3"]
FAIR = {"fair_by": "${payload.tenant}"}
KEYED = {"write": ["${payload.key}"]}
# With this limit, one tenant leaves half of the slots of `ROOMY` idle.
PER_TENANT = {"limit": {"key": "t:${payload.tenant}", "running": SLOTS}}
ROOMY = {"pool": {"concurrency": 2 * SLOTS}}


def narrow(rig: Rig, queue: Config | None = None, job: Config | None = None, **sections) -> Config:
    """No job reaches its `max_wait`, so each `deferred` is a job that was set aside."""
    base = {
        "pool": {"concurrency": SLOTS},
        "locks": {"lease": "2s", "max_wait": "1h"},
        "shutdown": {"drain": "100ms"},
        "queues": {rig.queue: {"prefetch": PREFETCH, **(queue or {})}},
        "jobs": {"work": rig.job(**(job or {}))},
    }
    return merged(rig.config(**base), sections)


def backlog(names: Iterable[object] = range(BACKLOG), **script) -> list[dict]:
    """The big tenant's jobs. Each has a key of its own, and waits for the gate `go`."""
    return [{"name": name, "tenant": "big", "key": name, "gate": "go", **script} for name in names]


def small(**script) -> list[dict]:
    return [{"name": name, "tenant": "small", "key": name, **script} for name in SMALL]


def wait_set_aside(rig: Rig, queue: str | None = None) -> None:
    """Waits until the queue has been read to its end, and jobs are ready in its overflow queues."""
    queue = queue or rig.queue
    wait_for(
        f"the backlog of {queue} to be set aside",
        lambda: not rig.amqp.depth(queue) and rig.amqp.set_aside(queue),
        every=0.1,
    )


def start_behind(rig: Rig, config: Config, jobs: list[dict]) -> Daemon:
    """Starts a replica, sends the jobs, and waits until it has set them aside."""
    daemon = rig.start(config)
    rig.amqp.publish_all(rig.queue, jobs)
    wait_set_aside(rig)
    return daemon


def wait_empty(rig: Rig, daemon: Daemon) -> None:
    queues = [rig.queue, f"{rig.queue}.ordered", f"{rig.queue}.waiting"]

    def is_empty() -> bool:
        ready = any(rig.amqp.depth(queue) or rig.amqp.set_aside(queue) for queue in queues)
        return not ready and not daemon.metric("held_bytes")

    wait_for("no job to be left in the broker or the replica", is_empty)


def assert_each_runs_once(rig: Rig, daemon: Daemon, jobs: list[dict]) -> None:
    """A run that was ended at its gate does not count."""
    rig.handler.wait_finished(len(jobs))
    wait_empty(rig, daemon)
    names = [run.name for run in rig.handler.finished()]
    assert sorted(names, key=str) == sorted((job["name"] for job in jobs), key=str)
