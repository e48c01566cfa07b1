"""A private three-node RabbitMQ cluster."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rig.servers import Epmd, RabbitMQ

NODES = 3
UNACKED = "messages_unacknowledged"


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
        running = _ask(nodes, "cluster_status")["running_nodes"]
        if len(running) != NODES:
            raise RuntimeError(f"the cluster formed with only {running}; see {folder}")
        yield nodes


def leader(nodes: list[RabbitMQ], queue: str) -> RabbitMQ | None:
    """The node that leads a quorum queue; None during an election."""
    leaders = {row["name"]: row["leader"] for row in _ask(nodes, "list_queues", "name", "leader")}
    return next((node for node in nodes if node.node == leaders.get(queue)), None)


def release_stranded_jobs(nodes: list[RabbitMQ]) -> list[str]:
    """Does what docs/failures.md says for messages that no channel holds. Returns their queues."""
    queues = _ask(nodes, "list_queues", "name", "leader", UNACKED)
    unacked = [queue for queue in queues if queue[UNACKED]]
    held = sum(channel[UNACKED] for channel in _ask(nodes, "list_channels", UNACKED))
    if sum(queue[UNACKED] for queue in unacked) <= held:
        return []
    for queue in unacked:
        follower = next(node for node in nodes if node.node != queue["leader"])
        member = f"{{'%2F_{queue['name']}', node()}}"
        follower.ctl("eval", f"Queue = {member}, ra:transfer_leadership(Queue, Queue).")
    return [queue["name"] for queue in unacked]


def _ask(nodes: list[RabbitMQ], *command: str) -> Any:
    return json.loads(nodes[0].ctl(*command, "--formatter", "json"))
