"""The job by which the tests of safety judge: deposits into the one key `balance`."""

from collections.abc import Iterable
from typing import Any

from rig.daemon import Config
from rig.redis_groups import ask
from rig.rig import Rig, merged
from rig.servers import Redis

# No key is granted for a lease after Redis has restarted, so a short one keeps the tests quick.
LEASE = "2s"


def deposits_config(rig: Rig, job: Config | None = None, **sections: Any) -> Config:
    """A config with no safety setting. `job` changes the job `work`, and `jobs` adds others."""
    work = merged(rig.job(id="${payload.n}", write=["balance"]), job or {})
    return rig.config(**merged({"jobs": {"work": work}, "locks": {"lease": LEASE}}, sections))


def deposit(rig: Rig, numbers: Iterable[int], amount: int = 1) -> None:
    rig.amqp.publish_all(rig.queue, [{"n": n, "add": amount} for n in numbers])


def balance_on(rig: Rig, server: Redis) -> int:
    """The balance as a primary or a replica has it."""
    return int(ask(server, "GET", f"{{{rig.namespace}}}:state:balance") or 0)


def fill_cache(server: Redis, megabytes: int) -> None:
    """Writes entries with a TTL, as an application's cache in the same Redis does."""
    with server.client() as client:
        for megabyte in range(megabytes):
            commands = client.pipeline(transaction=False)
            for entry in range(100):
                commands.set(f"cache:{megabyte}:{entry}", "x" * 10_000, ex=3600)
            commands.execute()
