"""A private three-node RabbitMQ cluster."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rig.servers import Epmd, RabbitMQ

NODES = 3


@contextmanager
def rabbitmq_cluster(folder: Path, advanced: str = "[].") -> Iterator[list[RabbitMQ]]:
    """The running nodes. A quorum queue declared on one has a member on each."""
    with ExitStack() as stack:
        epmd = stack.enter_context(Epmd(folder / "epmd"))
        nodes = [RabbitMQ(folder / f"node{n}", advanced=advanced, epmd=epmd) for n in range(NODES)]
        for node in nodes:
            node.config["cluster_formation.peer_discovery_backend"] = "classic_config"
            for number, peer in enumerate(nodes, 1):
                node.config[f"cluster_formation.classic_config.nodes.{number}"] = peer.node
            stack.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_ready()
        members = _ask(nodes, "cluster_status")["running_nodes"]
        if len(members) != NODES:
            raise RuntimeError(f"the cluster formed with only {members}; see {folder}")
        yield nodes


def leader(nodes: list[RabbitMQ], queue: str) -> RabbitMQ | None:
    """The node that leads a quorum queue; None during an election."""
    leaders = {row["name"]: row["leader"] for row in _ask(nodes, "list_queues", "name", "leader")}
    return next((node for node in nodes if node.node == leaders.get(queue)), None)


def consumers_node(nodes: list[RabbitMQ], queue: str) -> RabbitMQ | None:
    """A running node through which the queue is consumed."""
    # As JSON, a process id does not name its node.
    rows = running(nodes)[0].ctl("list_consumers", "queue_name", "channel_pid").splitlines()
    channels = " ".join(row for row in rows if row.startswith(f"{queue}\t"))
    return next((node for node in running(nodes) if node.node in channels), None)


def running(nodes: list[RabbitMQ]) -> list[RabbitMQ]:
    return [node for node in nodes if node.is_ready()]


def _ask(nodes: list[RabbitMQ], *command: str) -> Any:
    return json.loads(running(nodes)[0].ctl(*command, "--formatter", "json"))
