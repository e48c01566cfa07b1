"""Sentinel, Cluster and `wait_for_replicas`, against real ones."""

import signal

import pytest

from rig import Daemon, Redis, Rig, holds_for, wait_for, wait_for_count
from rig.redis_groups import (
    QUICK_SYNC,
    Cluster,
    SentinelGroup,
    ask,
    is_synced_replica,
    replica_of,
)


def start(rig: Rig, redis: dict, **settings) -> Daemon:
    job = rig.job(write=["k"], retry={"attempts": 1}, **settings)
    return rig.start(rig.config(jobs={"work": job}, redis=redis))


def total(rig: Rig, server: Redis) -> int:
    """`k`, as a primary or a replica has it."""
    return int(ask(server, "GET", f"{{{rig.namespace}}}:state:k") or 0)


def add_one(rig: Rig, daemon: Daemon) -> None:
    done = daemon.settled("done")
    rig.publish({"add": 1})
    daemon.wait_settled("done", done + 1)


def wait_replicated(primary: Redis) -> None:
    with primary.client() as client:
        written = client.info("replication")["master_repl_offset"]

        def confirmed() -> int:
            return client.info("replication").get("slave0", {}).get("offset", 0)

        wait_for("the replica to catch up", lambda: confirmed() >= max(written, 1))


@pytest.mark.parametrize("old_primary", ["dead", "silent", "writable"])
def test_the_daemon_follows_a_sentinel_failover(rig: Rig, old_primary):
    group = rig.cleanup.enter_context(SentinelGroup(rig.folder / "sentinel"))
    daemon, old = start(rig, group.config()), group.primary()
    add_one(rig, daemon)
    wait_replicated(old)

    if old_primary == "writable":
        group.fail_over()
        daemon.wait_log("Sentinel has made")
    else:
        old.signal(signal.SIGKILL if old_primary == "dead" else signal.SIGSTOP)
    new = group.wait_replaced(old)

    add_one(rig, daemon)
    assert total(rig, new) == 2
    first, second = rig.handler.started()
    assert second.job["fence"] > first.job["fence"]
    assert rig.cli("state", "get", "k").stdout == "2\n"


def test_dead_and_silent_sentinels_are_passed_over_and_none_is_needed_to_go_on(rig: Rig):
    group = rig.cleanup.enter_context(SentinelGroup(rig.folder / "sentinel"))
    group.sentinels[0].kill()
    group.sentinels[1].signal(signal.SIGSTOP)
    daemon = start(rig, group.config())

    group.sentinels[2].kill()

    holds_for("the daemon is ready", daemon.is_ready, 2)
    add_one(rig, daemon)


def test_a_primary_that_turns_readonly_is_left_and_its_lease_goes_on(rig: Rig):
    old = rig.private_redis(QUICK_SYNC)
    new = rig.run_server(replica_of(old, rig.folder / "replica"))
    daemon = start(rig, {"url": [old.url, new.url]})
    rig.publish({"gate": "go", "add": 1})
    rig.handler.wait_started()
    wait_replicated(old)

    # The roles swap with nothing lost, and no connection is closed.
    assert ask(old, "FAILOVER") == "OK"
    daemon.wait_log("connected to Redis", port=new.port)
    rig.handler.open("go")

    daemon.wait_settled("done")
    assert (total(rig, new), len(rig.handler.started())) == (1, 1)


def test_a_cluster_is_followed_from_any_node_and_past_that_nodes_death(rig: Rig):
    cluster = rig.cleanup.enter_context(Cluster(rig.folder / "cluster"))
    old = cluster.primary(rig.namespace)
    stranger = next(node for node in cluster.nodes[: cluster.SHARDS] if node is not old)
    daemons = [start(rig, cluster.config([seed])) for seed in (stranger, old)]
    rig.amqp.publish_all(rig.queue, [{"add": 1}] * 50)
    wait_for("the jobs", lambda: total(rig, old) == 50)
    wait_replicated(old)

    old.kill()

    new = cluster.wait_replaced(old, rig.namespace)
    for daemon in daemons:
        daemon.wait_log("connected to Redis", port=new.port)
    rig.amqp.publish_all(rig.queue, [{"add": 1}] * 50)
    wait_for_count("done jobs", lambda: sum(daemon.settled("done") for daemon in daemons), 100)
    listed = rig.cli_json("state", "list", "--json", config=rig.config(redis=cluster.config()))
    assert listed == [{"key": "k", "value": 100}]


@pytest.fixture
def replica(rig: Rig) -> Redis:
    server = rig.run_server(replica_of(rig.private_redis(QUICK_SYNC), rig.folder / "replica"))
    wait_for("the replica to sync", lambda: is_synced_replica(server))
    return server


def test_a_grant_waits_for_the_replica(rig: Rig, replica):
    daemon = start(rig, {"wait_for_replicas": 1})

    replica.signal(signal.SIGSTOP)
    rig.publish({"add": 1})

    daemon.wait_unready()
    holds_for("nothing runs", lambda: not rig.handler.started(), 1.5)
    replica.signal(signal.SIGCONT)
    daemon.wait_settled("done")
    assert total(rig, replica) == 1


def test_a_job_is_not_acked_until_the_replica_has_its_commit(rig: Rig, replica):
    daemon = start(rig, {"wait_for_replicas": 1})
    rig.publish({"gate": "go", "add": 1})
    rig.handler.wait_started()

    replica.signal(signal.SIGSTOP)
    rig.handler.open("go")

    wait_for("the primary to have it", lambda: rig.state("k"))
    holds_for("the job is not settled", lambda: daemon.settled("done") == 0, 1.5)
    replica.signal(signal.SIGCONT)
    daemon.wait_settled("done")
    assert (total(rig, replica), len(rig.handler.started())) == (1, 1)


def test_a_holder_whose_renewals_reach_no_replica_is_stopped(rig: Rig, replica):
    daemon = start(rig, {"wait_for_replicas": 1}, lease="3s")
    rig.publish({"gate": "never"})
    rig.handler.wait_started()

    replica.signal(signal.SIGSTOP)

    daemon.wait_metric("leases_lost_total", 1)
