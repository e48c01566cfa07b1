"""Which Redis node and which database a command really listens to."""

import json
from pathlib import Path

import pytest

from rig import Redis, Rig, free_port, wait_for
from rig.certificates import issue
from rig.redis_groups import ask
from shared import background


def tls_cluster(rig: Rig, names: str) -> list[int]:
    """The TLS ports of a node with no slots and of one with all. Both announce IP addresses."""
    folder: Path = rig.folder
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    issue(folder, "ca")
    issue(folder, "server", *signed, "-addext", f"subjectAltName={names}")
    ports, buses = [free_port(), free_port()], [free_port(), free_port()]
    nodes = [
        rig.run_server(
            Redis(
                folder / f"node-{port}",
                f"cluster-enabled yes\ncluster-port {bus}\ntls-port {port}\ntls-auth-clients no\n"
                f"tls-cert-file {folder}/server.pem\ntls-key-file {folder}/server.key",
            )
        )
        for port, bus in zip(ports, buses, strict=True)
    ]
    ask(nodes[1], "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    ask(nodes[0], "CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    wait_for("the Cluster", lambda: all("state:ok" in ask(n, "CLUSTER", "INFO") for n in nodes))
    return ports


@pytest.mark.parametrize("names", ["DNS:localhost", "DNS:localhost,IP:127.0.0.1"])
def test_a_tls_cluster_that_announces_ip_addresses_is_reached(rig: Rig, names):
    seed, _ = tls_cluster(rig, names)
    redis = {"url": f"rediss://localhost:{seed}", "tls": {"ca_file": str(rig.folder / "ca.pem")}}
    config = rig.config(redis=redis, jobs={"work": rig.job(write=["a"])})

    rig.cli("state", "set", "a", "1", timeout=20)
    rig.start(config)
    rig.cli("enqueue", "work", '{"add": 2}', "--wait")

    assert rig.cli_json("state", "get", "a") == [3]


def test_a_node_with_a_certificate_for_another_host_is_refused(rig: Rig):
    _, port = tls_cluster(rig, "DNS:other.invalid")
    tls = {"ca_file": str(rig.folder / "ca.pem")}
    rig.config(
        redis={"url": [f"rediss://{h}:{port}" for h in ("localhost", "127.0.0.1")], "tls": tls}
    )
    assert "not valid for name" in rig.cli("state", "get", "a", expect=1).stderr


@pytest.mark.parametrize(("ours", "theirs"), [(0, 3), (3, 0)])
def test_state_watch_shows_no_value_from_another_database(rig: Rig, ours, theirs):
    server = rig.private_redis()
    address = f"redis://127.0.0.1:{server.port}"
    here, there = (rig.config(redis={"url": f"{address}/{number}"}) for number in (ours, theirs))
    _, lines = background(rig, here, "state", "watch", "k")
    wait_for("the first value", lines)

    for value in (1, 2):
        rig.cli("state", "set", "k", '"theirs"', config=there)
        rig.cli("state", "set", "k", str(value), config=here)
        wait_for("our value", lambda value=value: str(value) in lines())

    assert [json.loads(line) for line in lines()] == [None, 1, 2]
