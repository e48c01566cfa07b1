"""The servers that a chaos run stands on, and the faults that they suffer."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import redis

from chaos import losses
from chaos.cache import MAXMEMORY, Cache, limited
from chaos.failovers import NO_UNASKED_FAILOVER, ClusterFailovers, SentinelFailovers
from chaos.history import Span
from chaos.replica import Faults
from chaos.workload import BANK, NAMESPACE
from rig import Config, RabbitMQ, Redis, wait_for
from rig.rabbitmq_cluster import consumers_node, leader, rabbitmq_cluster
from rig.redis_groups import Cluster, SentinelGroup
from rig.servers import Server

# A delay queue forwards a message again if its target did not confirm it: by default, 3 min later.
PROMPT_FORWARDING = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}]."
DURABLE = "appendonly yes\nappendfsync always"
SAVES_WHEN_STOPPED = "shutdown-on-sigterm save"
# Mean seconds between the faults of a server. RabbitMQ takes long to boot.
RABBITMQ_PERIOD, REDIS_PERIOD, FAILOVER_PERIOD = 60.0, 10.0, 14.0
# A slot move begins with this many keys, so that the namespace lies on two shards.
KEYS_MOVED_FIRST = 25


@dataclass
class Setup:
    amqp_urls: list[str]
    # The daemon's [redis] section, and a client of the current primary.
    redis_config: Config
    redis: Callable[[], redis.Redis]
    # By server: its faults, and their period.
    faults: dict[str, tuple[Faults, float]]
    failovers: list[Span] = field(default_factory=list)
    # The faults that destroy data, by kind. They take turns with the other faults of "Redis".
    damages: dict[str, losses.Damage] = field(default_factory=dict)
    # Whether the daemon learns Redis's address from Redis, so that no proxy can stand before it.
    is_redis_discovered: bool = False
    # The run's last fault, which is never made good.
    lasting_fault: Faults = field(default_factory=dict)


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


def _broker(folder: Path, stack: ExitStack) -> RabbitMQ:
    return stack.enter_context(RabbitMQ(folder / "rabbitmq", advanced=PROMPT_FORWARDING))


def _empty_restart(store: Redis) -> dict[str, losses.Damage]:
    return {"Redis: restarts empty": partial(losses.restart_empty, store)}


def _failover_faults(name: str, failovers: SentinelFailovers | ClusterFailovers) -> Faults:
    return {
        f"{name} failover: SIGKILL of the primary": failovers.kill_primary,
        f"{name} failover: after a silent link": failovers.silence_link_and_kill_primary,
        f"{name} failover: from a live primary": failovers.replace_live_primary,
    }


def _on_durable_redis(
    folder: Path, stack: ExitStack, nodes: list[RabbitMQ], faults: Faults
) -> Setup:
    store = stack.enter_context(Redis(folder / "redis", DURABLE))
    tracks = {
        "RabbitMQ": (faults, RABBITMQ_PERIOD),
        "Redis": (restarts("Redis with AOF", store), REDIS_PERIOD),
    }
    urls = [node.url for node in nodes]
    return Setup(urls, {"url": store.url}, store.client, tracks, damages=_empty_restart(store))


def single(folder: Path, stack: ExitStack) -> Setup:
    broker = _broker(folder, stack)

    def crash(_: float) -> None:
        broker.kill()
        logged = broker.log.stat().st_size
        broker.start()
        elect_leaders(broker, since=logged)

    faults = restarts("RabbitMQ", broker) | {"RabbitMQ: SIGKILL": crash}
    return _on_durable_redis(folder, stack, [broker], faults)


def cluster(folder: Path, stack: ExitStack) -> Setup:
    nodes = stack.enter_context(rabbitmq_cluster(folder / "rabbitmq", PROMPT_FORWARDING))

    def start_all() -> None:
        for node in nodes:
            if not node.is_ready():
                node.start()

    def lose_leader(seconds: float) -> None:
        start_all()
        node = wait_for("the work queue to have a leader", lambda: leader(nodes, BANK))
        node.kill()
        time.sleep(seconds)
        node.start()

    def lose_consumers_node(_: float) -> None:
        """On an ordered queue that is the sequencer's. It stays down until the next fault."""
        start_all()
        wait_for("the work queue to be consumed", lambda: consumers_node(nodes, BANK), 90).kill()

    stays_down: Faults = {"RabbitMQ cluster: a consumer's node stays down": lose_consumers_node}
    faults: Faults = {"RabbitMQ cluster: SIGKILL of the leader": lose_leader} | stays_down
    return replace(_on_durable_redis(folder, stack, nodes, faults), lasting_fault=stays_down)


def sentinel(folder: Path, stack: ExitStack) -> Setup:
    broker = _broker(folder, stack)
    group = stack.enter_context(SentinelGroup(folder / "redis"))
    failovers = SentinelFailovers(group)
    return Setup(
        [broker.url],
        group.config(),
        lambda: group.primary().client(),
        {"Redis": (_failover_faults("Sentinel", failovers), FAILOVER_PERIOD)},
        failovers.spans,
        is_redis_discovered=True,
    )


def redis_cluster(folder: Path, stack: ExitStack) -> Setup:
    broker = _broker(folder, stack)
    shards = stack.enter_context(Cluster(folder / "redis", NO_UNASKED_FAILOVER))
    failovers = ClusterFailovers(shards)

    def move_slot(keys: int, seconds: float) -> None:
        shards.begin_slot_move(NAMESPACE, keys)
        time.sleep(seconds)
        shards.finish_slot_move(NAMESPACE)
        shards.wait_whole()

    moves: Faults = {
        "Cluster slot move: stalls before the first key": partial(move_slot, 0),
        "Cluster slot move: stalls with keys on both shards": partial(move_slot, KEYS_MOVED_FIRST),
    }
    return Setup(
        [broker.url],
        shards.config(),
        lambda: shards.primary(NAMESPACE).client(),
        {"Redis": (moves | _failover_faults("Cluster", failovers), REDIS_PERIOD)},
        failovers.spans,
        is_redis_discovered=True,
    )


def volatile_lru(folder: Path, stack: ExitStack) -> Setup:
    """The cache is never cleared, so Redis is at its limit from the first job to the last."""
    broker = _broker(folder, stack)
    config = f"{SAVES_WHEN_STOPPED}\n{limited('volatile-lru')}"
    store = stack.enter_context(Redis(folder / "redis", config))
    cache = Cache(store)
    cache.overflow()

    def restart(_: float) -> None:
        store.restart()
        cache.overflow()

    faults: Faults = {
        "volatile-lru: evicts every key with a TTL": lambda _: cache.overflow(),
        "Redis with snapshots: restart": restart,
    }
    older = partial(losses.restart_from_older_snapshot, store)
    return Setup(
        [broker.url],
        {"url": store.url},
        store.client,
        {"Redis": (faults, REDIS_PERIOD)},
        damages=_empty_restart(store) | {"Redis: restarts from an older snapshot": older},
    )


def allkeys_lru(folder: Path, stack: ExitStack) -> Setup:
    broker = _broker(folder, stack)
    store = stack.enter_context(Redis(folder / "redis", limited("allkeys-lru")))
    cache = Cache(store)
    return Setup(
        [broker.url],
        {"url": store.url},
        store.client,
        {"Redis": ({"allkeys-lru: nearly full": cache.fill_nearly_for}, REDIS_PERIOD)},
        damages={
            "allkeys-lru: evicts a few of our keys": partial(losses.evict_our_keys, store, 2000),
            "allkeys-lru: evicts most of our keys": partial(
                losses.evict_our_keys, store, MAXMEMORY
            ),
        },
    )


# By name: how to start it, and its share of the run. The slowest come first.
SETUPS: dict[str, tuple[Callable[[Path, ExitStack], Setup], int]] = {
    "cluster": (cluster, 2),
    "single": (single, 3),
    "sentinel": (sentinel, 2),
    "redis-cluster": (redis_cluster, 2),
    "volatile-lru": (volatile_lru, 3),
    "allkeys-lru": (allkeys_lru, 2),
}
# Their Redis restarts from snapshots. If a replica ends meanwhile, jobs may run out of order.
LOSE_ORDER = ("volatile-lru", "allkeys-lru")
