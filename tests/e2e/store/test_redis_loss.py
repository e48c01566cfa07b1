"""Redis is emptied, goes back or evicts: jobs stay exact, or they stop and say why."""

import shutil
import signal

import pytest

from rig import Daemon, Rig, holds_for, wait_for
from rig.deposits import deposit, deposits_config, fill_cache
from rig.postgres import Database

pytestmark = pytest.mark.usefixtures("redis_kind")

LOST = "Redis has lost data"


def start_with_balance_of_20(rig: Rig, **sections) -> Daemon:
    daemon = rig.start(deposits_config(rig, **sections))
    deposit(rig, [1], amount=20)
    daemon.wait_settled("done")
    return daemon


def is_next_command_a_reading_of_the_witness(monitor) -> bool:
    command = monitor.connection.read_response(disable_decoding=True)
    return b'"EVALSHA"' in command and b"read_witness" in command


def assert_deposits_wait(rig: Rig, daemon: Daemon) -> None:
    """Sends the deposit 2, of 5, which must not run even once Redis grants keys again."""
    runs = len(rig.handler.started())
    deposit(rig, [2], amount=5)
    daemon.wait_metric("state_lost", 1)
    daemon.wait_metric("redis_up", 1)
    holds_for("the deposit waits", lambda: len(rig.handler.started()) == runs, 1)
    code, why = daemon.get("/readyz")
    assert code == 503 and LOST in why and "leasehold state accept-loss" in why


@pytest.mark.parametrize("how", ["restart", "flush", "replica drained", "replica killed"])
def test_jobs_wait_for_the_operator_when_redis_has_been_emptied(rig: Rig, how):
    server = rig.private_redis()
    daemon = start_with_balance_of_20(rig)

    if how.startswith("replica"):
        daemon.stop() if how == "replica drained" else daemon.kill()
    if how == "flush":
        rig.redis.flushall()
    else:
        server.restart()
    if how.startswith("replica"):
        daemon = rig.start(ready=False)

    assert_deposits_wait(rig, daemon)
    assert LOST in rig.cli("status").stderr
    assert LOST in rig.cli_json("status", "--json")[0]["problems"][0]
    rig.cli("state", "set", "balance", "20")
    rig.cli("state", "accept-loss")
    wait_for("the deposit", lambda: rig.state("balance") in (25, 45))
    assert {run.attempt for run in rig.handler.started()} == {1}
    daemon.wait_ready()
    daemon.stop()
    assert rig.start().metric("state_lost") == 0


@pytest.mark.parametrize("is_replica_running", [True, False])
def test_an_old_snapshot_is_a_loss_and_jobs_go_on_once_the_data_is_back(
    rig: Rig, is_replica_running
):
    server = rig.private_redis()
    daemon, snapshot = start_with_balance_of_20(rig), server.folder / "dump.rdb"
    rig.redis.save()
    old = shutil.copy(snapshot, rig.folder / "old.rdb")
    deposit(rig, [3], amount=100)
    daemon.wait_settled("done", 2)
    if not is_replica_running:
        daemon.stop()
    rig.redis.save()
    whole = shutil.copy(snapshot, rig.folder / "whole.rdb")

    shutil.copy(old, snapshot)
    server.restart()
    daemon = daemon if is_replica_running else rig.start(ready=False)
    assert_deposits_wait(rig, daemon)

    shutil.copy(whole, snapshot)
    server.restart()
    wait_for("the deposit", lambda: rig.state("balance") == 125)
    daemon.wait_ready()


def test_a_loss_that_was_found_in_an_empty_redis_is_not_declared_in_the_restored_one(rig: Rig):
    server, broker = rig.private_redis(), rig.proxy(rig.amqp.url)
    start_with_balance_of_20(rig).stop()
    snapshot = server.folder / "dump.rdb"
    rig.redis.save()
    whole = shutil.move(snapshot, rig.folder / "whole.rdb")
    server.restart()
    broker.slow(0.1)
    with server.client().monitor() as monitor:
        daemon = rig.start(deposits_config(rig, amqp={"url": broker.url}), ready=False)
        # After its second reading, the daemon has one more question for RabbitMQ.
        for _ in range(2):
            wait_for(
                "a reading", lambda: is_next_command_a_reading_of_the_witness(monitor), every=0
            )
        broker.silence()
    shutil.move(whole, snapshot)
    server.restart()
    wait_for("it to connect again", lambda: daemon.metric("reconnects_total", server="redis"))

    broker.restore()

    deposit(rig, [2], amount=5)
    wait_for("the deposit", lambda: rig.state("balance") == 25)


def test_no_copy_is_made_whose_receipt_would_go_when_the_data_is_put_back(rig: Rig):
    """Its original could come again after a crash, and nothing would tell that the two are one."""
    server = rig.private_redis()
    jobs, queues = {"mail": rig.job(type="mail")}, {rig.queue: {"prefetch": 4}}
    daemon = start_with_balance_of_20(rig, jobs=jobs, queues=queues)
    snapshot = server.folder / "dump.rdb"
    rig.redis.save()
    whole = shutil.move(snapshot, rig.folder / "whole.rdb")
    server.restart()
    daemon.wait_metric("state_lost", 1)

    # So many crowd the window, and are to be set aside.
    deposit(rig, range(2, 12), amount=1)
    rig.publish({"n": 1}, type="mail")

    daemon.wait_settled("done", job_name="mail")
    assert daemon.settled("deferred") == 0
    shutil.move(whole, snapshot)
    server.restart()
    wait_for("the deposits", lambda: rig.state("balance") == 30)


def test_a_restart_that_loses_nothing_stops_nothing(rig: Rig):
    server = rig.private_redis("appendonly yes")
    daemon = start_with_balance_of_20(rig)

    server.restart()
    deposit(rig, [2], amount=5)

    daemon.wait_settled("done", 2)
    assert rig.state("balance") == 25 and not daemon.logs(LOST)


def test_importing_a_current_export_ends_the_loss_and_an_old_one_does_not(rig: Rig):
    rig.private_redis()
    daemon = start_with_balance_of_20(rig)
    old = rig.cli("state", "export", "--records").stdout
    deposit(rig, [3], amount=100)
    daemon.wait_settled("done", 2)
    daemon.stop()
    current = rig.cli("state", "export", "--records").stdout
    rig.redis.flushall()
    daemon = rig.start(ready=False)
    daemon.wait_metric("state_lost", 1)

    assert "accept-loss" in rig.cli("state", "import", stdin=old).stderr
    assert_deposits_wait(rig, daemon)
    rig.cli("state", "import", "--overwrite", stdin=current)

    deposit(rig, [3], amount=100)
    daemon.wait_settled("duplicate")
    daemon.wait_settled("done")
    assert rig.state("balance") == 125


def test_a_url_that_points_at_another_redis_is_noticed(rig: Rig):
    rig.private_redis()
    start_with_balance_of_20(rig).stop()

    rig.private_redis()

    assert_deposits_wait(rig, rig.start(deposits_config(rig), ready=False))


def test_jobs_with_no_keys_go_on_while_data_is_lost(rig: Rig):
    rig.private_redis()
    daemon = start_with_balance_of_20(rig, jobs={"mail": rig.job(type="mail", id="${payload.n}")})
    rig.redis.flushall()
    assert_deposits_wait(rig, daemon)

    rig.publish({"n": 1}, type="mail")

    daemon.wait_settled("done", job_name="mail")


def test_with_no_state_jobs_go_on_but_only_once_a_forgotten_holder_has_stopped(rig: Rig):
    server = rig.private_redis()
    link = rig.proxy(server.url)
    one_job = {rig.queue: {"prefetch": 1}}
    config = deposits_config(rig, {"lease": "4s"}, redis={"url": link.url}, queues=one_job)
    cut_off = rig.start(config)
    rig.publish({"n": 1, "gate": "never"})
    rig.handler.wait_started()

    link.silence()
    rig.redis.flushall()
    other = rig.start(deposits_config(rig, {"lease": "4s"}), ready=False)
    rig.publish({"n": 2, "name": "next"})

    rig.handler.wait_started(name="next")
    assert cut_off.metric("leases_lost_total") == 1
    assert other.metric("state_lost") == 0


@pytest.mark.parametrize("job", [{}, {"state_expiry": "1h", "history": 5}], ids=["", "expiring"])
def test_under_volatile_lru_a_full_cache_takes_no_lock_record_or_state(rig: Rig, job):
    server = rig.private_redis("maxmemory 8mb\nmaxmemory-policy volatile-lru")
    daemon = rig.start(deposits_config(rig, job))
    deposit(rig, range(100))
    daemon.wait_settled("done", 100)
    rig.publish({"n": 100, "add": 1, "gate": "go"})
    rig.handler.wait_started(101)

    fill_cache(server, 40)
    rig.handler.open("go")
    deposit(rig, range(101))

    daemon.wait_settled("duplicate", 101)
    assert rig.redis.info("stats")["evicted_keys"] > 1000
    assert (rig.state("balance"), len(rig.handler.started())) == (101, 101)
    assert daemon.is_ready()


def test_under_volatile_lru_state_still_expires(rig: Rig):
    rig.private_redis("maxmemory 8mb\nmaxmemory-policy volatile-lru")
    rig.start(deposits_config(rig))

    rig.cli("state", "set", "session", "1", "--expiry", "2s")
    rig.cli("state", "set", "kept", "1", "--expiry", "1s")
    rig.cli("state", "set", "kept", "2")

    assert ["expires_at" in line for line in rig.cli_json("state", "export")] == [False, True]
    wait_for("the value to go", lambda: rig.state("session") is None)
    assert rig.state("kept") == 2


def test_state_with_a_ttl_is_made_safe_when_the_policy_becomes_volatile(rig: Rig):
    server = rig.private_redis()
    daemon = rig.start(deposits_config(rig, {"state_expiry": "1h"}))
    deposit(rig, [1], amount=20)
    daemon.wait_settled("done")
    key = f"{{{rig.namespace}}}:state:balance"
    assert rig.redis.ttl(key) > 0

    rig.redis.config_set("maxmemory-policy", "volatile-lru", "maxmemory", "8mb")
    wait_for("the TTL to go", lambda: rig.redis.ttl(key) == -1)
    deposit(rig, [1], amount=20)
    daemon.wait_settled("duplicate")
    fill_cache(server, 20)

    deposit(rig, [2], amount=5)
    daemon.wait_settled("done", 2)
    assert rig.state("balance") == 25


def test_under_allkeys_lru_a_redis_near_its_limit_is_full_and_an_eviction_is_a_loss(rig: Rig):
    server = rig.private_redis("maxmemory 100mb\nmaxmemory-policy allkeys-lru")
    daemon = start_with_balance_of_20(rig)
    fill_cache(server, 30)

    rig.redis.config_set("maxmemory", int(rig.redis.info("memory")["used_memory"] * 1.07))
    wait_for("the cause", lambda: "near its maxmemory" in daemon.get("/readyz")[1])
    assert daemon.metric("state_lost") == 0

    fill_cache(server, 40)
    daemon.wait_metric("state_lost", 1)
    rig.redis.config_set("maxmemory", "200mb")
    assert_deposits_wait(rig, daemon)


@pytest.mark.parametrize("command", ["expire", "hincrby", "sadd", "info"])
def test_a_user_that_lacks_a_command_of_any_script_is_told_before_a_job_runs(rig: Rig, command):
    server = rig.private_redis(f"user app on >secret ~* &* +@all -{command}")
    url = server.url.replace("//", "//app:secret@")

    daemon = rig.start(deposits_config(rig, redis={"url": url}), ready=False)

    fix = f"ACL SETUSER <user> '~{{{rig.namespace}}}:*' +{command}"
    wait_for("the fix", lambda: fix in daemon.get("/readyz")[1])


@pytest.mark.parametrize("job", [{}, {"id": None}], ids=["own id", "default id"])
def test_records_are_small_and_are_swept_after_remember(rig: Rig, job):
    rig.private_redis()
    config = deposits_config(rig, job | {"write": None, "remember": "1h"})
    daemon = rig.start(config)
    prefix = f"{{{rig.namespace}}}:"
    lines = "".join(f'{{"n": {n}}}\n' for n in range(2000))

    rig.cli("enqueue", "work", stdin=lines)
    daemon.wait_settled("done", 2000)
    wait_for("the acks to be safe", lambda: not rig.redis.exists(f"{prefix}receipts"))
    hashes = rig.redis.keys(f"{prefix}records:*")
    assert sum(map(rig.redis.hlen, hashes)) == 2000
    assert sum(map(rig.redis.memory_usage, hashes)) <= 100 * 2000

    daemon.stop()
    rig.redis.delete(*hashes)
    daemon = rig.start(deposits_config(rig, job | {"write": None, "remember": "1s"}))
    rig.cli("enqueue", "work", stdin=lines)
    daemon.wait_settled("done", 2000)
    wait_for("the sweep", lambda: not rig.redis.keys(f"{prefix}records:*"))


def start_database_job(rig: Rig, database: Database) -> Daemon:
    jobs = {"mail": rig.job(type="mail"), "pay": rig.job(type="pay", id="${payload.name}")}
    jobs["pay"] |= {"database": "main", "write": ["account:${payload.name}"]}
    return start_with_balance_of_20(rig, jobs=jobs, databases={"main": {"url": database.url}})


def commit_transactions(rig: Rig, database: Database, count: int, **script) -> None:
    """The handler waits at the gate `go` while the test is its transaction."""
    payloads = [{"name": n, "gate": "go", **script} for n in range(count)]
    rig.amqp.publish_all(rig.queue, payloads, type="pay")
    for run in rig.handler.wait_started(1 + count)[1:]:
        with database.transaction() as transaction:
            transaction.execute("SELECT leasehold.commit(%s)", (run.job["claim"],))


def test_jobs_with_a_database_go_on_while_data_is_lost(rig: Rig, database):
    rig.private_redis()
    daemon = start_database_job(rig, database)
    rig.redis.flushall()
    assert_deposits_wait(rig, daemon)

    commit_transactions(rig, database, 1)
    rig.handler.open("go")

    daemon.wait_settled("done", job_name="pay")


def test_the_reply_of_a_job_that_has_committed_outlasts_a_frozen_redis(rig: Rig, database):
    server = rig.private_redis()
    daemon = start_database_job(rig, database)
    reply = {"enqueue": [{"job": "mail", "payload": {"name": "mail"}}]}
    commit_transactions(rig, database, 5, reply=reply)

    server.signal(signal.SIGSTOP)
    rig.handler.open("go")
    rig.handler.wait_finished(6)
    # Redis would still take the commits if they reached it within their lease.
    daemon.wait_unready()
    server.signal(signal.SIGCONT)

    daemon.wait_settled("done", 5, job_name="mail")
    assert daemon.metric("leases_lost_total") == 5
