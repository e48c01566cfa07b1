"""A private three-node RabbitMQ cluster."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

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
        running = json.loads(nodes[0].ctl("cluster_status", "--formatter", "json"))["running_nodes"]
        if len(running) != NODES:
            raise RuntimeError(f"the cluster formed with only {running}; see {folder}")
        yield nodes


def leader(nodes: list[RabbitMQ], queue: str) -> RabbitMQ | None:
    """The node that leads a quorum queue; None during an election."""
    queues = json.loads(nodes[0].ctl("list_queues", "name", "leader", "--formatter", "json"))
    leaders = {row["name"]: row["leader"] for row in queues}
    return next((node for node in nodes if node.node == leaders.get(queue)), None)
