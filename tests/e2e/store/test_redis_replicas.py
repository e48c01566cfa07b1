"""With no setting, a failover loses no job that was acked, and a moving slot tears no commit."""

import signal
import sys

import pytest

from rig import Proxy, Redis, Rig, holds_for, wait_for
from rig.deposits import balance_on, deposit, deposits_config
from rig.ports import LOOPBACK
from rig.redis_groups import QUICK_SYNC, Cluster, SentinelGroup, ask, is_synced_replica

pytestmark = pytest.mark.usefixtures("redis_kind")

DOUBLING_BATCH = """
import json, pathlib, sys, time
state = json.load(sys.stdin)["state"]
pathlib.Path("started").touch()
while not pathlib.Path("go").exists():
    time.sleep(0.02)
print(json.dumps({"outcome": "done", "state": {key: 2 * (state[key] or 0) for key in state}}))
"""


def replica_behind_proxy(rig: Rig, primary: Redis) -> tuple[Redis, Proxy]:
    link = rig.proxy(primary.url)
    config = f"{QUICK_SYNC}\nreplicaof {LOOPBACK} {link.port}"
    replica = rig.run_server(Redis(rig.folder / "replica", config))
    wait_for("the replica to sync", lambda: is_synced_replica(replica))
    wait_for("it to be online", lambda: "state=online" in ask(primary, "INFO", "replication"))
    return replica, link


@pytest.mark.parametrize("job", [{}, {"commit": "grouped"}, {"remember": "0s"}], ids=str)
def test_deposits_survive_the_promotion_of_a_replica_whose_link_went_silent(rig: Rig, job):
    primary = rig.private_redis(QUICK_SYNC)
    replica, link = replica_behind_proxy(rig, primary)
    daemon = rig.start(deposits_config(rig, job, redis={"url": [primary.url, replica.url]}))
    deposit(rig, range(50))
    daemon.wait_settled("done", 50)
    assert daemon.metric("redis_copies") == 2
    assert "2 copies" in rig.cli("status").stdout

    link.silence()
    deposit(rig, range(50, 100))
    wait_for("the cause", lambda: "0 of its 1 replicas confirm" in daemon.get("/readyz")[1])
    assert (daemon.settled("done"), balance_on(rig, replica)) == (50, 50)
    primary.kill()
    assert ask(replica, "REPLICAOF", "NO", "ONE") == "OK"

    daemon.wait_settled("done", 100)
    assert balance_on(rig, replica) == 100
    assert (daemon.metric("state_lost"), daemon.metric("redis_copies")) == (0, 1)


def test_nothing_is_sent_or_dead_on_a_commit_that_no_replica_has(rig: Rig):
    primary = rig.private_redis(QUICK_SYNC)
    _, link = replica_behind_proxy(rig, primary)
    jobs = {"mail": rig.job(type="mail")}
    daemon = rig.start(deposits_config(rig, {"lease": "30s"}, jobs=jobs))
    reply = {"enqueue": [{"job": "mail", "payload": {"name": "mail"}}]}
    rig.publish({"n": 1, "add": 1, "gate": "go", "reply": reply})
    rig.publish({"n": 2, "reply": {"outcome": "reject"}})
    rig.handler.wait_started()
    daemon.wait_metric("jobs_waiting", 1)

    link.silence()
    rig.handler.open("go")
    rig.handler.wait_finished(2)

    holds_for("nothing is settled", lambda: daemon.metric("jobs_total") == 0, 1.5)
    assert not rig.handler.started("mail") and rig.amqp.depth(rig.dead_queue) == 0
    link.restore()
    daemon.wait_settled("done", 2)
    daemon.wait_settled("dead")


def test_a_batch_does_not_commit_on_state_that_a_failover_has_undone(rig: Rig):
    """The replica has the batch's first lock, but neither the deposit nor its second lock."""
    primary = rig.private_redis(QUICK_SYNC)
    replica, link = replica_behind_proxy(rig, primary)
    handler = rig.folder / "double.py"
    handler.write_text(DOUBLING_BATCH)
    doubling = rig.job(type="double", id="${payload.key}", write=["${payload.key}"])
    doubling |= {"batch": {"size": 2, "wait": "1s"}, "lease": "8s"}
    doubling["handler"] = {
        "kind": "exec",
        "command": [sys.executable, str(handler)],
        "input": "job",
    }
    config = deposits_config(
        rig, jobs={"double": doubling}, redis={"url": [primary.url, replica.url]}
    )
    daemon = rig.start(config)
    deposit(rig, [1], amount=10)
    daemon.wait_settled("done")

    rig.amqp.publish_all(rig.queue, [{"key": "other"}, {"key": "balance"}], type="double")
    wait_for("the batch", (rig.folder / "started").exists)
    # No test can cut a link between two calls, so the replica is put as such a cut leaves it.
    lock = f"{{{rig.namespace}}}:lock:balance"
    wait_for("the replica to have the locks", lambda: ask(replica, "EXISTS", lock))
    link.silence()
    primary.kill()
    ask(replica, "REPLICAOF", "NO", "ONE")
    ask(replica, "SET", f"{{{rig.namespace}}}:state:balance", 7)
    daemon.wait_log("connected to Redis", port=replica.port)
    (rig.folder / "go").touch()

    daemon.wait_settled("done", 3)
    assert balance_on(rig, replica) == 14


def test_jobs_go_on_after_a_replica_has_left_for_good(rig: Rig):
    primary = rig.private_redis(QUICK_SYNC)
    replica, _ = replica_behind_proxy(rig, primary)
    daemon = rig.start(deposits_config(rig))
    daemon.wait_metric("redis_copies", 2)

    replica.kill()
    deposit(rig, range(5))

    daemon.wait_settled("done", 5)
    assert (rig.state("balance"), daemon.metric("redis_copies")) == (5, 1)


def test_jobs_go_on_where_there_is_no_wait(rig: Rig):
    replica_behind_proxy(rig, rig.private_redis(f'{QUICK_SYNC}\nrename-command WAIT ""'))
    daemon = rig.start(deposits_config(rig))

    deposit(rig, range(5))

    daemon.wait_settled("done", 5)
    assert "1 copy" in rig.cli("status").stdout


def test_a_failover_from_a_primary_that_still_takes_writes_loses_no_deposit(rig: Rig):
    group = rig.cleanup.enter_context(SentinelGroup(rig.folder / "sentinel"))
    rig.start(deposits_config(rig, redis=group.config()))
    old = group.primary()
    rig.amqp.publish_all(rig.queue, [{"n": n, "add": 1, "sleep": 0.01} for n in range(300)])
    wait_for("some deposits", lambda: balance_on(rig, old) >= 10)

    new = group.fail_over()

    wait_for("all deposits", lambda: balance_on(rig, new) == 300, timeout=60)
    assert rig.daemons[0].metric("state_lost") == 0


@pytest.mark.parametrize("setting", [{}, {"wait_for_replicas": 1}], ids=["auto", "1"])
def test_a_frozen_replica_holds_a_fan_in_up_and_breaks_no_connection(rig: Rig, setting):
    replica, _ = replica_behind_proxy(rig, rig.private_redis(QUICK_SYNC))
    jobs = {name: rig.job(type=name) for name in ("part", "report")}
    daemon = rig.start(rig.config(jobs=jobs | {"work": rig.job()}, redis=setting))
    parts = [{"job": "part", "payload": {"name": "part", "gate": "go"}}] * 20
    rig.publish({"reply": {"enqueue": parts, "then": {"job": "report", "payload": {"name": "r"}}}})
    rig.handler.wait_started(20, "part")

    replica.signal(signal.SIGSTOP)
    rig.handler.open("go")

    holds_for("the connection stays", lambda: not daemon.metric("reconnects_total"), 4)
    replica.signal(signal.SIGCONT)
    daemon.wait_settled("done", 22)
    assert len(rig.handler.started("r")) == 1


def test_jobs_wait_while_a_slot_moves_and_every_transfer_is_whole(rig: Rig):
    cluster = rig.cleanup.enter_context(Cluster(rig.folder / "cluster"))
    accounts = [f"account:{n}" for n in range(20)]
    daemon = rig.start(deposits_config(rig, {"write": accounts}, redis=cluster.config()))
    deposit(rig, range(10))
    daemon.wait_settled("done", 10)

    cluster.begin_slot_move(rig.namespace, keys=15)
    deposit(rig, range(20))

    wait_for("the cause", lambda: "slot is moving" in daemon.get("/readyz")[1])
    holds_for("no job runs", lambda: len(rig.handler.started()) == 10, 1)
    cluster.finish_slot_move(rig.namespace)
    daemon.wait_settled("done", 20)
    daemon.wait_settled("duplicate", 10)
    assert rig.cli_json("state", "get", *accounts) == [20] * 20
