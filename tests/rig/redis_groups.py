"""Redis under Sentinel, and Redis Cluster: real servers on loopback that fail over within seconds.

group = rig.cleanup.enter_context(SentinelGroup(rig.folder / "sentinel"))
rig.start(rig.config(redis=group.config()))
group.primary().kill()
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from rig.daemon import Config
from rig.ports import LOOPBACK, free_port
from rig.servers import Redis
from rig.waiting import wait_for

# Redis otherwise waits five seconds for more replicas before it syncs the first.
QUICK_SYNC = "repl-diskless-sync-delay 0\nrepl-ping-replica-period 1"
DOWN_AFTER_MS = 1500
KEYS_PER_MIGRATE = 500
MIGRATE_TIMEOUT_MS = 30_000


def ask(server: Redis, *command: object) -> Any:
    """The plain reply; None from a server that is dead, frozen or refuses."""
    once = Retry(NoBackoff(), 0)
    client: Any = redis.Redis(
        LOOPBACK, server.port, socket_timeout=1, retry=once, protocol=2, decode_responses=True
    )
    with client, suppress(redis.RedisError):
        client.response_callbacks.clear()
        return client.execute_command(*command)
    return None


def is_synced_replica(server: Redis) -> bool:
    return "master_link_status:up" in (ask(server, "INFO", "replication") or "")


def replica_of(primary: Redis, folder: Path, config: str = "") -> Redis:
    return Redis(folder, f"{QUICK_SYNC}\nreplicaof {LOOPBACK} {primary.port}\n{config}")


def _set_slot(node: Redis, slot: int, state: str, other: Redis) -> None:
    def is_set() -> bool:
        return bool(
            ask(node, "CLUSTER", "SETSLOT", slot, state, ask(other, "CLUSTER", "MYID") or "")
        )

    wait_for(f"a node to take SETSLOT {state}", is_set)


def _move_keys(source: Redis, target: Redis, slot: int, count: int) -> int:
    """Moves at most `count` keys of a slot, and returns how many it found."""
    client: Any = redis.Redis(LOOPBACK, source.port, socket_timeout=MIGRATE_TIMEOUT_MS / 1000)
    with client:
        names = client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, count)
        if names:
            client.migrate(LOOPBACK, target.port, names, 0, MIGRATE_TIMEOUT_MS)
    return len(names)


class _Group:
    """`with` starts the servers, waits until they could fail over, and kills them at the end."""

    def __init__(self, nodes: Sequence[Redis]) -> None:
        self.nodes = nodes
        self._running = ExitStack()

    def _form(self) -> None:
        raise NotImplementedError

    def _start(self, servers: Sequence[Redis]) -> None:
        for server in servers:
            self._running.callback(server.kill)
            server.launch()
        for server in servers:
            server.wait_ready()

    def _node_at(self, port: int | str) -> Redis:
        return next(node for node in self.nodes if node.port == int(port))

    def __enter__(self) -> Self:
        try:
            self._start(self.nodes)
            self._form()
        except BaseException:
            self._running.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()


class SentinelGroup(_Group):
    """A primary, its replicas and three sentinels. `config` is added to each node's redis.conf."""

    NAME = "main"

    def __init__(self, folder: Path, config: str = "", replicas: int = 1) -> None:
        first = Redis(folder / "node-0", f"{QUICK_SYNC}\n{config}")
        others = [replica_of(first, folder / f"node-{n + 1}", config) for n in range(replicas)]
        super().__init__([first, *others])
        watching = (
            f"sentinel monitor {self.NAME} {LOOPBACK} {first.port} 2\n"
            f"sentinel down-after-milliseconds {self.NAME} {DOWN_AFTER_MS}\n"
            f"sentinel failover-timeout {self.NAME} 3000"
        )
        self.sentinels = [
            Redis(folder / f"sentinel-{n}", watching, ["--sentinel"]) for n in range(3)
        ]

    def config(self) -> Config:
        """A daemon's `redis` section."""
        urls = [sentinel.url for sentinel in self.sentinels]
        return {"url": self.nodes[0].url, "sentinel": {"name": self.NAME, "url": urls}}

    def primary(self) -> Redis:
        """According to the first sentinel that answers."""
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.NAME)
        _, port = next(filter(None, (ask(sentinel, *question) for sentinel in self.sentinels)))
        return self._node_at(port)

    def fail_over(self) -> Redis:
        """Promotes a replica though the primary is well, and returns it."""
        old = self.primary()

        def is_replaced() -> bool:
            # Sentinel gives up on a replica that is slow to answer, and does not try again unasked.
            fields = ask(self.sentinels[0], "SENTINEL", "MASTER", self.NAME) or []
            seen = dict(zip(fields[::2], fields[1::2], strict=True))
            if seen.get("port") == str(old.port) and "failover_in_progress" not in seen["flags"]:
                ask(self.sentinels[0], "SENTINEL", "FAILOVER", self.NAME)
            return self.primary() is not old

        wait_for("Sentinel to promote a replica", is_replaced, timeout=60)
        return self.primary()

    def wait_replaced(self, old: Redis) -> Redis:
        wait_for("Sentinel to name a new primary", lambda: self.primary() is not old, timeout=60)
        return self.primary()

    def wait_whole(self) -> None:
        """Waits until every node but the primary is a replica that has caught up."""

        def is_whole() -> bool:
            primary = self.primary()
            return all(is_synced_replica(node) for node in self.nodes if node is not primary)

        wait_for("the replicas to sync", is_whole, timeout=60)

    def _form(self) -> None:
        # A sentinel looks for replicas as it starts, and then only every ten seconds.
        wait_for("the replicas to sync", lambda: all(map(is_synced_replica, self.nodes[1:])))
        self._start(self.sentinels)
        # A sentinel that gets no CPU for 2 s would do nothing for the next 30.
        for sentinel in self.sentinels:
            ask(sentinel, "SENTINEL", "DEBUG", "TILT-PERIOD", 1000)

        def knows_all(sentinel: Redis) -> bool:
            peers = ask(sentinel, "SENTINEL", "SENTINELS", self.NAME) or []
            replicas = ask(sentinel, "SENTINEL", "REPLICAS", self.NAME) or []
            return (len(peers), len(replicas)) == (len(self.sentinels) - 1, len(self.nodes) - 1)

        wait_for("the sentinels to meet", lambda: all(map(knows_all, self.sentinels)))


class Cluster(_Group):
    """Three shards, each a primary and a replica. `config` is added to each node's redis.conf."""

    SHARDS = 3

    def __init__(self, folder: Path, config: str = "") -> None:
        self._bus_ports = [free_port() for _ in range(2 * self.SHARDS)]
        # By namespace: the source and the target of a slot move that has begun.
        self._moves: dict[str, tuple[Redis, Redis]] = {}
        common = (
            f"{QUICK_SYNC}\ncluster-enabled yes\ncluster-node-timeout {DOWN_AFTER_MS}\n"
            f"cluster-replica-validity-factor 0\n{config}"
        )
        super().__init__(
            [
                Redis(folder / f"node-{bus}", f"{common}\ncluster-port {bus}")
                for bus in self._bus_ports
            ]
        )

    def config(self, seeds: Iterable[Redis] | None = None) -> Config:
        """A daemon's `redis` section, which names every node or only `seeds`."""
        return {"url": [node.url for node in seeds or self.nodes]}

    def primary(self, namespace: str) -> Redis:
        """The node that has the namespace, according to the first node that answers."""
        slot = key_slot(namespace.encode())
        ranges = next(filter(None, (ask(node, "CLUSTER", "SLOTS") for node in self.nodes)))
        return next(self._node_at(at[1]) for low, high, at, *_ in ranges if low <= slot <= high)

    def wait_replaced(self, old: Redis, namespace: str) -> Redis:
        wait_for("a replica to take over", lambda: self.primary(namespace) is not old, timeout=60)
        return self.primary(namespace)

    def begin_slot_move(self, namespace: str, keys: int = 0) -> Redis:
        """Starts to move the namespace's slot to another shard, and returns that shard's primary.

        Only `keys` of its keys are moved, so the rest stay behind until `finish_slot_move`.
        """
        slot, source = key_slot(namespace.encode()), self.primary(namespace)
        target = next(node for node in self._primaries() if node is not source)
        self._moves[namespace] = source, target
        _set_slot(target, slot, "IMPORTING", source)
        _set_slot(source, slot, "MIGRATING", target)
        _move_keys(source, target, slot, keys)
        return target

    def finish_slot_move(self, namespace: str) -> Redis:
        """Moves the remaining keys, gives the slot to its new primary, and returns that node."""
        slot, (source, target) = key_slot(namespace.encode()), self._moves.pop(namespace)
        while _move_keys(source, target, slot, KEYS_PER_MIGRATE):
            pass
        others = [node for node in self._primaries() if node not in (source, target)]
        # The target comes first, or the two would redirect clients to each other.
        for node in (target, source, *others):
            _set_slot(node, slot, "NODE", target)
        wait_for("the Cluster to name the new owner", lambda: self.primary(namespace) is target)
        return target

    def _primaries(self) -> list[Redis]:
        return [node for node in self.nodes if (ask(node, "ROLE") or [None])[0] == "master"]

    def wait_whole(self) -> None:
        """Waits until every node sees each shard with a replica, and those have caught up."""

        def sees_all(node: Redis) -> bool:
            ranges = ask(node, "CLUSTER", "SLOTS") or []
            is_up = "cluster_state:ok" in (ask(node, "CLUSTER", "INFO") or "")
            # After a slot move, a shard has several ranges.
            ports = {at[1] for _, _, *nodes in ranges for at in nodes}
            return is_up and len(ports) == len(self.nodes)

        def is_whole() -> bool:
            synced = sum(map(is_synced_replica, self.nodes))
            return synced == self.SHARDS and all(map(sees_all, self.nodes))

        wait_for("the Cluster to be whole", is_whole, timeout=60, every=0.2)

    def _form(self) -> None:
        primaries, replicas = self.nodes[: self.SHARDS], self.nodes[self.SHARDS :]
        for shard, node in enumerate(primaries):
            low, end = (REDIS_CLUSTER_HASH_SLOTS * n // self.SHARDS for n in (shard, shard + 1))
            ask(node, "CLUSTER", "ADDSLOTSRANGE", low, end - 1)
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", shard + 1)
        for node in self.nodes:
            for other, bus_port in zip(self.nodes, self._bus_ports, strict=True):
                if other is not node:
                    ask(node, "CLUSTER", "MEET", LOOPBACK, other.port, bus_port)
        for primary, replica in zip(primaries, replicas, strict=True):
            self._follow(replica, ask(primary, "CLUSTER", "MYID"))
        self.wait_whole()

    def _follow(self, replica: Redis, primary_id: str) -> None:
        wait_for("the nodes to meet", lambda: ask(replica, "CLUSTER", "REPLICATE", primary_id))
