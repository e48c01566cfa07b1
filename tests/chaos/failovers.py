"""Failovers under Sentinel and in a Redis Cluster, each within a known span of time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from chaos.history import Span
from chaos.workload import NAMESPACE
from rig import Redis, wait_for
from rig.ports import LOOPBACK
from rig.redis_groups import DOWN_AFTER_MS, Cluster, SentinelGroup, ask

NEVER_MS = 24 * 3600 * 1000
# On a busy machine a Cluster would otherwise fail over unasked, outside any span.
NO_UNASKED_FAILOVER = "cluster-replica-no-failover yes"
FAILOVER_TIMEOUT = 60


def _replication(server: Redis) -> dict[str, str]:
    lines = (ask(server, "INFO", "replication") or "").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def _tell(server: Redis, *command: object) -> None:
    wait_for(f"a server to take {command}", lambda: ask(server, *command) is not None)


def _wait_caught_up(primary: Redis, replica: Redis) -> None:
    """Waits until the replica has every write that was made before this call."""
    written = int(wait_for("an offset", lambda: _replication(primary).get("master_repl_offset")))
    wait_for(
        "the replica to catch up",
        lambda: int(_replication(replica).get("slave_repl_offset", -1)) >= written,
    )


@contextmanager
def _silent_link(replica: Redis) -> Iterator[None]:
    """The replica applies nothing that it is sent meanwhile, and its primary lists it as online."""
    _tell(replica, "CLIENT", "PAUSE", NEVER_MS, "WRITE")
    yield
    # Closing the link discards what has piled up in it.
    _tell(replica, "CLIENT", "KILL", "TYPE", "master")
    _tell(replica, "CLIENT", "UNPAUSE")


class SentinelFailovers:
    def __init__(self, group: SentinelGroup) -> None:
        self.spans: list[Span] = []
        self._group = group
        # On a busy machine the sentinels would otherwise fail over unasked, outside any span.
        self._suspect_after(NEVER_MS)

    def kill_primary(self, _: float) -> None:
        with self._replacing_primary() as (old, _replica):
            old.kill()
            self._wait_replaced(old)

    def silence_link_and_kill_primary(self, seconds: float) -> None:
        with self._replacing_primary() as (old, replica):
            with _silent_link(replica):
                time.sleep(seconds)
                old.kill()
            self._wait_replaced(old)

    def replace_live_primary(self, seconds: float) -> None:
        """The old primary goes on taking writes, which are lost."""
        with self._replacing_primary():
            self._group.fail_over()
            time.sleep(seconds)

    def _wait_replaced(self, old: Redis) -> None:
        self._suspect_after(DOWN_AFTER_MS)
        self._group.wait_replaced(old)
        self._suspect_after(NEVER_MS)

    @contextmanager
    def _replacing_primary(self) -> Iterator[tuple[Redis, Redis]]:
        old, began = self._group.primary(), time.monotonic()
        [replica] = (node for node in self._group.nodes if node is not old)
        _wait_caught_up(old, replica)
        yield old, replica
        old.kill()
        self.spans.append(Span(began, time.monotonic()))

        wait_for("the sentinels to agree", lambda: self._all_name(replica))
        # Or it would come back as a second primary, and an empty one.
        with old.config_file.open("a") as config:
            config.write(f"\nreplicaof {LOOPBACK} {replica.port}\n")
        old.start()
        self._group.wait_whole()

    def _all_name(self, primary: Redis) -> bool:
        question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._group.NAME)
        address = [LOOPBACK, str(primary.port)]
        return all(ask(sentinel, *question) == address for sentinel in self._group.sentinels)

    def _suspect_after(self, milliseconds: int) -> None:
        setting = (self._group.NAME, "down-after-milliseconds", milliseconds)
        for sentinel in self._group.sentinels:
            _tell(sentinel, "SENTINEL", "SET", *setting)


class ClusterFailovers:
    """For the shard that has the namespace, in a Cluster that has `NO_UNASKED_FAILOVER`."""

    def __init__(self, cluster: Cluster) -> None:
        self.spans: list[Span] = []
        self._cluster = cluster

    def kill_primary(self, _: float) -> None:
        with self._replacing_primary() as (old, replica):
            old.kill()
            self._elect(replica)
            old.start()

    def silence_link_and_kill_primary(self, seconds: float) -> None:
        with self._replacing_primary() as (old, replica):
            with _silent_link(replica):
                time.sleep(seconds)
                old.kill()
            self._elect(replica)
            old.start()

    def replace_live_primary(self, _: float) -> None:
        """The old primary is not asked, and takes writes until it hears of its successor."""
        with self._replacing_primary() as (_old, replica):
            ask(replica, "CLUSTER", "FAILOVER", "TAKEOVER")

    def _elect(self, replica: Redis) -> None:
        setting = ("CONFIG", "SET", "cluster-replica-no-failover")
        _tell(replica, *setting, "no")
        wait_for(
            "the replica to take over", partial(_has_role, replica, "master"), FAILOVER_TIMEOUT
        )
        _tell(replica, *setting, "yes")

    @contextmanager
    def _replacing_primary(self) -> Iterator[tuple[Redis, Redis]]:
        old, began = self._cluster.primary(NAMESPACE), time.monotonic()

        def follower() -> Redis | None:
            nodes = self._cluster.nodes
            return next(
                (n for n in nodes if _replication(n).get("master_port") == str(old.port)), None
            )

        replica = wait_for("the shard to have a replica", follower)
        _wait_caught_up(old, replica)
        yield old, replica
        wait_for("the old primary to follow", partial(_has_role, old, "slave"), FAILOVER_TIMEOUT)
        self.spans.append(Span(began, time.monotonic()))
        self._cluster.wait_replaced(old, NAMESPACE)
        self._cluster.wait_whole()


def _has_role(server: Redis, role: str) -> bool:
    return _replication(server).get("role") == role
