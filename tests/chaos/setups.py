"""The servers that a chaos run stands on, and the faults that they suffer."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import redis

from chaos.failovers import Failovers
from chaos.history import Failover
from chaos.replica import Faults
from chaos.workload import BANK
from rig import Config, RabbitMQ, Redis, wait_for
from rig.rabbitmq_cluster import leader, rabbitmq_cluster, release_stranded_jobs
from rig.redis_groups import SentinelGroup
from rig.servers import Server

# A delay queue forwards a message again if its target did not confirm it: by default, 3 min later.
PROMPT_FORWARDING = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}]."
DURABLE = "appendonly yes\nappendfsync always"
# Mean seconds between the faults of a server. RabbitMQ takes long to boot.
RABBITMQ_PERIOD, REDIS_PERIOD, FAILOVER_PERIOD = 60.0, 12.0, 15.0


@dataclass
class Setup:
    amqp_urls: list[str]
    # The daemon's [redis] section, and a client of the current primary.
    redis_config: Config
    redis: Callable[[], redis.Redis]
    # By server: its faults, and their period.
    faults: dict[str, tuple[Faults, float]]
    failovers: list[Failover] = field(default_factory=list)
    # Returns the queues that had any. Only a cluster can strand a job.
    release_stranded_jobs: Callable[[], list[str]] = list


def restarts(name: str, server: Server) -> Faults:
    def crash(_: float) -> None:
        server.kill()
        server.start()

    return {f"{name}: restart": lambda _: server.restart(), f"{name}: SIGKILL": crash}


def elect_leaders(broker: RabbitMQ, since: int) -> None:
    """What docs/failures.md tells an operator to do for a queue that a crash left without one."""
    log = broker.log.read_bytes()[since:].decode(errors="replace")
    for queue in re.findall(r"member of queue '(\S+)' .* name_not_registered", log):
        print(f"RabbitMQ started {queue} anew; electing its leader")
        broker.ctl("eval", f"ra:trigger_election({{'%2F_{queue}', node()}}).")


def _on_durable_redis(
    folder: Path, stack: ExitStack, nodes: list[RabbitMQ], faults: Faults
) -> Setup:
    store = stack.enter_context(Redis(folder / "redis", DURABLE))
    tracks = {
        "RabbitMQ": (faults, RABBITMQ_PERIOD),
        "Redis": (restarts("Redis with AOF", store), REDIS_PERIOD),
    }
    return Setup([node.url for node in nodes], {"url": store.url}, store.client, tracks)


def single(folder: Path, stack: ExitStack) -> Setup:
    broker = stack.enter_context(RabbitMQ(folder / "rabbitmq", advanced=PROMPT_FORWARDING))

    def crash(_: float) -> None:
        broker.kill()
        logged = broker.log.stat().st_size
        broker.start()
        elect_leaders(broker, since=logged)

    faults = restarts("RabbitMQ", broker) | {"RabbitMQ: SIGKILL": crash}
    return _on_durable_redis(folder, stack, [broker], faults)


def cluster(folder: Path, stack: ExitStack) -> Setup:
    nodes = stack.enter_context(rabbitmq_cluster(folder / "rabbitmq", PROMPT_FORWARDING))

    def lose_leader(seconds: float) -> None:
        node = wait_for("the work queue to have a leader", lambda: leader(nodes, BANK))
        node.kill()
        time.sleep(seconds)
        node.start()

    faults: Faults = {"RabbitMQ cluster: SIGKILL of the leader": lose_leader}
    setup = _on_durable_redis(folder, stack, nodes, faults)
    return replace(setup, release_stranded_jobs=partial(release_stranded_jobs, nodes))


def sentinel(folder: Path, stack: ExitStack, wait_for_replicas: int) -> Setup:
    broker = stack.enter_context(RabbitMQ(folder / "rabbitmq", advanced=PROMPT_FORWARDING))
    group = stack.enter_context(SentinelGroup(folder / "redis"))
    failovers = Failovers(group)
    faults: Faults = {
        "Sentinel failover: SIGKILL of the primary": failovers.crash,
        "Sentinel failover: from a live primary": failovers.depose,
    }
    return Setup(
        [broker.url],
        group.config() | {"wait_for_replicas": wait_for_replicas},
        lambda: group.primary().client(),
        {"Redis": (faults, FAILOVER_PERIOD)},
        # With the only replica waited for, a failover has no excuse for losing a commit.
        [] if wait_for_replicas else failovers.spans,
    )


# By name: how to start it, and its share of the run's time.
SETUPS: dict[str, tuple[Callable[[Path, ExitStack], Setup], int]] = {
    "single": (single, 4),
    "cluster": (cluster, 2),
    "sentinel": (partial(sentinel, wait_for_replicas=0), 1),
    "sentinel-wait": (partial(sentinel, wait_for_replicas=1), 1),
}
