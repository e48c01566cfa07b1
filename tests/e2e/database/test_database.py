"""Exactly once in PostgreSQL. The handler waits at a gate while the test is its transaction."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from rig import Rig, holds_for, wait_for
from rig.endpoint import Answer, Endpoint

COMMIT = "SELECT leasehold.commit(%s, %s::jsonb)"
RECEIPT = {"result": 7, "enqueue": [{"job": "receipt", "payload": {"name": "receipt"}}]}
QUICK = {"attempts": 2, "delay": "100ms"}


def configure(rig: Rig, database, sections=None, **settings):
    keys = {"write": ["${payload.write[*]}"], "read": ["${payload.read[*]}"]}
    work = rig.job(id="${payload.name}", database="main", retry=QUICK, **keys) | settings
    receipt = rig.job(type="receipt", id="${properties.message_id}")
    return rig.config(
        databases={"main": {"url": database.url}},
        jobs={"work": work, "receipt": receipt},
        **sections or {},
    )


def send(rig: Rig, name, write="a", read="", **script):
    rig.publish({"name": name, "write": list(write), "read": list(read), "gate": name, **script})


def claim_of(rig: Rig, name, run=1):
    return rig.handler.wait_started(run, name)[run - 1].job["claim"]


def commit(database, claim, outputs=None):
    with database.transaction() as transaction:
        transaction.execute(COMMIT, (claim, outputs and json.dumps(outputs)))


def refusal(database, claim, outputs=None):
    with pytest.raises(psycopg.Error) as raised:
        commit(database, claim, outputs)
    return raised.value.sqlstate


def rows(database, table):
    return database.value(f"SELECT count(*) FROM leasehold.{table}")


def lose_redis(rig: Rig):
    rig.redis.delete(*rig.redis.keys(f"{{{rig.namespace}}}:*"))


def frozen_with(rig: Rig, database, name, **keys):
    """Freezes a replica while it runs a job, and starts another, to which Redis grants anything."""
    config = configure(rig, database)
    first = rig.start(config)
    send(rig, name, **keys)
    claim = claim_of(rig, name)
    first.signal(signal.SIGSTOP)
    lose_redis(rig)
    config["jobs"]["work"]["queue"] = config["jobs"]["receipt"]["queue"] = rig.new_queue("other")
    rig.queue = config["jobs"]["work"]["queue"]
    return claim, first, rig.start(config)


def test_a_job_commits_once_and_its_stored_outputs_are_sent(rig, database):
    daemon = rig.start(configure(rig, database))
    payload = json.dumps({"name": "one", "write": ["a'\0;é"], "read": ["b"], "gate": "one"})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.cli_json, "enqueue", "work", payload, "--wait")
        claim = claim_of(rig, "one")
        commit(database, claim, RECEIPT)
        assert refusal(database, claim) == "LH001"
        rig.handler.open("one")
        assert waiting.result() == [7]
    daemon.wait_settled("done", 2)
    assert "claim" not in rig.handler.started("receipt")[0].job

    lose_redis(rig)
    assert rig.cli_json("result", "work", "one") == [7]
    send(rig, "one")
    daemon.wait_settled("duplicate", job_name="work")
    assert len(rig.handler.started("one")) == 1
    assert len({run.job["id"] for run in rig.handler.wait_started(2, "receipt")}) == 1
    assert rows(database, "claims") == 0


@pytest.mark.parametrize(
    "script",
    [{"exit": 9}, {"fail": 9}, {"reply": {"outcome": "reject"}}, {"add": 1}, {"sleep": 600}],
)
def test_a_job_that_has_committed_is_done_however_its_handler_ends(rig, database, script):
    daemon = rig.start(configure(rig, database, timeout="4s"))
    send(rig, "one", **script)
    commit(database, claim_of(rig, "one"), RECEIPT)
    rig.handler.open("one")

    daemon.wait_settled("done", 2)
    assert (len(rig.handler.started("one")), rig.state("a")) == (1, None)
    assert daemon.logs("but its transaction has committed")


def test_a_job_with_the_most_keys_commits_and_a_reload_cannot_make_it_forget(rig, database):
    config = configure(rig, database)
    daemon = rig.start(config)
    del config["jobs"]["work"]["database"]
    config["jobs"]["work"]["remember"] = "0s"
    daemon.reconfigure(config)
    daemon.wait_log("jobs.work.remember")
    send(rig, "one", write=map(str, range(500)), read=map(str, range(500, 1000)))
    commit(database, claim_of(rig, "one"))
    assert (rows(database, "keys"), rows(database, "done")) == (1000, 1)


def test_outputs_are_sent_though_the_handler_the_daemon_and_redis_die_after_the_commit(
    rig, database
):
    with rig.amqp.channel() as channel:
        channel.queue_declare(events := rig.new_queue("events"), durable=True)
        channel.queue_bind(events, "amq.direct", events)
    first = rig.start(configure(rig, database, remember="1ms", publish_to=["amq.direct"]))
    send(rig, "one")
    event = {"exchange": "amq.direct", "routing_key": events, "payload": 10**30}
    commit(database, claim_of(rig, "one"), RECEIPT | {"publish": [event]})
    first.kill()
    lose_redis(rig)
    database.sql("SELECT leasehold.sweep(100)")

    rig.start().wait_settled("done", job_name="receipt")
    assert rig.amqp.take(events)[0].payload == 10**30
    assert len(rig.handler.started("one")) == 1
    wait_for("the row to be swept", lambda: rows(database, "done") == 0)


def test_no_claim_of_a_dead_job_commits(rig, database):
    rig.start(configure(rig, database))
    rig.handler.open("one")
    send(rig, "one", fail=2)

    assert rig.amqp.take(rig.dead_queue)[0].headers["leasehold-reason"] == "exhausted"
    claims = [run.job["claim"] for run in rig.handler.started()]
    assert [refusal(database, claim) for claim in [*claims, "", "a.b", None]] == ["LH002"] * 5


def test_an_endpoint_cannot_commit_once_its_last_attempt_has_timed_out(rig, database):
    with Endpoint(Answer(gate=(gate := threading.Event()))) as endpoint:
        handler = {"kind": "http", "url": endpoint.url}
        rig.start(configure(rig, database, handler=handler, timeout="2s", retry={"attempts": 1}))
        send(rig, "one")
        assert "timed out" in rig.amqp.take(rig.dead_queue)[0].headers["leasehold-error"]
        assert refusal(database, endpoint.requests[0].headers["Leasehold-Claim"]) == "LH002"
        gate.set()


def test_an_exec_handler_has_its_claim_and_try_commits_with_one(rig, database):
    script = (
        "import os, sys, psycopg\nwith psycopg.connect(sys.argv[1]) as c:\n"
        f" c.execute({COMMIT!r}, (os.environ['LEASEHOLD_CLAIM'], {json.dumps(RECEIPT)!r}))"
    )
    handler = {"kind": "exec", "command": [sys.executable, "-c", script, database.url]}
    configure(rig, database, handler=handler)
    payload = '{"name": "one", "write": ["a"], "read": []}'

    [report] = rig.cli_json("try", "work", payload, "--json")
    assert (report["committed"], report["reply"]["result"]) == (True, 7)
    assert "has committed in the database" in rig.cli("try", "work", payload, expect=1).stderr
    rig.start()
    assert rig.cli_json("enqueue", "work", payload.replace("one", "two"), "--wait") == [7]

    configure(rig, database)
    forgetful = rig.cli("try", "work", payload.replace("one", "three"), expect=1)
    assert "dead letters as uncommitted" in forgetful.stderr
    assert "its writes may be in the database" in forgetful.stderr


@pytest.mark.parametrize("has_committed", [False, True])
def test_a_cancel_revokes_the_claim_of_a_dead_replica_unless_it_has_committed(
    rig, database, has_committed
):
    first = rig.start(configure(rig, database))
    send(rig, "one")
    claim = claim_of(rig, "one")
    first.kill()
    if has_committed:
        commit(database, claim, RECEIPT)
    rig.cli("cancel", "work", "one")

    daemon = rig.start()
    daemon.wait_settled("done" if has_committed else "cancelled")
    assert refusal(database, claim) == ("LH001" if has_committed else "LH002")


@pytest.mark.parametrize(
    ("earlier", "later", "is_void"),
    [
        ({"write": "ab"}, {"write": "bc"}, True),
        ({"write": "a"}, {"write": "", "read": "a"}, True),
        ({"write": "b", "read": "a"}, {"write": "a"}, True),
        ({"write": "b", "read": "a"}, {"write": "c", "read": "a"}, False),
    ],
)
def test_a_later_claim_voids_a_conflicting_one_before_it_commits_and_at_no_attempt(
    rig, database, earlier, later, is_void
):
    old, first, second = frozen_with(rig, database, "old", fail=1, **earlier)
    with database.transaction("REPEATABLE READ") as reader:
        reader.execute("SELECT 1")
        send(rig, "new", **later)
        new = claim_of(rig, "new")
        if not is_void:
            reader.execute(COMMIT, (old, None))
            return commit(database, new)
    assert refusal(database, old) == "LH002"
    commit(database, new)
    rig.handler.open("new")
    second.wait_settled("done")

    rig.handler.open("old")
    first.signal(signal.SIGCONT)
    assert rig.handler.wait_started(2, "old")[1].attempt == 1
    assert first.metric("database_void_claims_total") == 1


def test_being_overtaken_spends_no_attempt_even_if_redis_never_noticed(rig, database):
    daemon = rig.start(configure(rig, database, retry={"attempts": 1}))
    send(rig, "one", fail=1)
    claim = claim_of(rig, "one")
    database.sql("DELETE FROM leasehold.keys")
    assert refusal(database, claim) == "LH002"
    rig.handler.open("one")

    daemon.wait_settled("dead")
    assert [run.attempt for run in rig.handler.started()] == [1, 1]


def test_a_handler_that_freezes_in_its_commit_holds_up_only_its_keys_and_not_for_long(
    rig, database
):
    old, _, second = frozen_with(rig, database, "old")
    with psycopg.connect(database.url) as frozen:
        frozen.execute(COMMIT, (old, None))
        send(rig, "behind")
        send(rig, "beside", write="z")
        # A statement now and then keeps the transaction from being ended as idle.
        wait_for(
            "one job to run and the other to be set aside",
            lambda: frozen.execute("SELECT") and second.settled("deferred") > 0,
        )
        wait_for(
            "the other job", lambda: frozen.execute("SELECT") and rig.handler.started("beside")
        )
        assert not rig.handler.started("behind")

        assert rig.handler.wait_started(1, "behind")[0].attempt == 1
        with pytest.raises(psycopg.Error):
            frozen.commit()
    assert rows(database, "done") == 0


def test_an_ending_waits_for_a_commit_that_is_under_way(rig, database):
    daemon = rig.start(configure(rig, database, retry={"attempts": 1}))
    send(rig, "one", fail=1)
    with database.transaction() as slow:
        slow.execute(COMMIT, (claim_of(rig, "one"), None))
        rig.handler.open("one")
        wait_for("it", lambda: slow.execute("SELECT") and daemon.metric("database_busy_total"))
    daemon.wait_settled("done")


def test_jobs_and_endings_wait_while_the_database_is_down(rig, database):
    daemon = rig.start(configure(rig, database, retry={"attempts": 1}))
    send(rig, "one", fail=1)
    commit(database, claim_of(rig, "one"))
    database.server.kill()
    try:
        rig.handler.open("one")
        send(rig, "two", write="b")
        rig.publish({}, type="receipt", message_id="free")
        daemon.wait_settled("done", job_name="receipt")
        daemon.wait_metric("database_up", 0)
        assert 'the database "main" is not available' in daemon.get("/readyz")[1]
        holds_for("no ending", lambda: daemon.metric("jobs_total", job_name="work") == 0, 1)
        assert not rig.handler.started("two")
    finally:
        database.server.start()
    daemon.wait_settled("done", job_name="work")
    assert rig.handler.wait_started(1, "two")[0].attempt == 1
    daemon.wait_ready()


def test_a_drain_does_not_wait_for_a_database_that_is_silent(rig, database):
    proxy = rig.proxy(database.url)
    config = configure(rig, database, {"shutdown": {"drain": "1s"}})
    config["databases"]["main"]["url"] = proxy.url
    daemon = rig.start(config)
    send(rig, "one")
    claim_of(rig, "one")
    proxy.silence()
    rig.handler.open("one")
    rig.handler.wait_finished()

    assert daemon.stop() == 0
    assert rig.amqp.take(rig.queue)[0].payload["name"] == "one"


@pytest.mark.parametrize(
    "outputs",
    [
        [1],
        "text",
        {"state": {}},
        {"enqueue": {"job": "receipt"}},
        {"enqueue": [{"payload": 1}]},
        {"enqueue": ["receipt"]},
        {"enqueue": [None]},
        {"publish": [{"exchange": 1}]},
        {"result": "x" * 2000},
    ],
)
def test_outputs_that_could_not_be_sent_are_refused_before_the_commit(rig, database, outputs):
    rig.start(configure(rig, database, {"bounds": {"reply": "1KiB"}}))
    send(rig, "one")
    claim = claim_of(rig, "one")
    assert refusal(database, claim, outputs) in ("22023", "54000")
    commit(database, claim, {"result": None, "enqueue": None, "publish": []})


def test_a_fan_in_that_is_stored_with_the_commit_outlives_the_handler(rig, database):
    rig.start(configure(rig, database))
    send(rig, "one", exit=1)
    assert refusal(database, claim_of(rig, "one"), {"then": {"payload": 1}}) == "22023"
    then = {"job": "receipt", "payload": {"name": "then"}}
    commit(database, claim_of(rig, "one"), RECEIPT | {"then": then})
    rig.handler.open("one")
    [child] = rig.handler.wait_started(name="then")[0].job["children"]
    assert child["outcome"] == "done"


def test_a_follow_up_for_an_unknown_job_is_kept_until_a_replay_can_send_it(rig, database):
    config = configure(rig, database, remember="1ms")
    first = rig.start(config)
    send(rig, "one")
    commit(database, claim_of(rig, "one"), {"enqueue": [{"job": "reciept"}]})
    rig.handler.open("one")
    first.wait_settled("dead")
    assert "has committed, but" in rig.cli_json("dead", "list", rig.queue, "--json")[0]["error"]
    first.stop()
    database.sql("UPDATE leasehold.done SET committed_at = now() - interval '2 hours'")
    assert "1 job(s) committed" in rig.cli("doctor", "--wait", "0s", expect=None).stdout

    config["jobs"]["receipt"]["formerly"] = "reciept"
    second = rig.start(config)
    rig.cli("dead", "replay", rig.queue)
    second.wait_settled("done", job_name="receipt")
    assert len(rig.handler.started("one")) == 1


def test_what_was_done_before_a_database_was_set_or_under_another_name_is_a_duplicate(
    rig, database
):
    config = configure(rig, database)
    del config["jobs"]["work"]["database"]
    rig.handler.open("one")
    with rig.start(config) as before:
        send(rig, "one")
        before.wait_settled("done")
        before.stop()
    config = configure(rig, database)
    with rig.start(config) as daemon:
        send(rig, "one")
        daemon.wait_settled("duplicate")
        send(rig, "two")
        commit(database, claim_of(rig, "two"), RECEIPT)
        rig.handler.open("two")
        daemon.wait_settled("done", 2)
        daemon.stop()

    lose_redis(rig)
    config["jobs"]["renamed"] = config["jobs"].pop("work") | {"formerly": "work"}
    renamed = rig.start(config)
    send(rig, "two")
    renamed.wait_settled("duplicate", job_name="renamed")
    assert len({run.job["id"] for run in rig.handler.wait_started(2, "receipt")}) == 1
    assert len(rig.handler.started()) == 4


def test_a_redelivered_duplicate_does_not_wait_while_redis_has_lost_data(rig, database):
    daemon = rig.start(configure(rig, database, {"locks": {"lease": "2s"}}))
    rig.cli("state", "set", "other", "1")
    send(rig, "first")
    commit(database, claim_of(rig, "first"))
    rig.handler.open("first")
    daemon.wait_settled("done")
    lose_redis(rig)
    daemon.wait_metric("state_lost", 1)
    send(rig, "one")
    commit(database, claim_of(rig, "one"), RECEIPT)
    rig.handler.open("one")
    daemon.wait_settled("done", 3)
    daemon.stop()
    send(rig, "one")
    with rig.amqp.channel() as channel:
        wait_for("its first delivery", lambda: channel.basic_get(rig.queue)[0])

    rig.start(ready=False).wait_settled("duplicate", job_name="work")


@pytest.mark.parametrize("has_job_with_state", [False, True])
def test_a_commit_during_a_loss_of_redis_leaves_no_place_in_the_data_that_is_restored(
    rig, database, has_job_with_state
):
    server = rig.private_redis("save 3600 1")
    sections = {"queues": {rig.queue: {"ordered": True}}, "locks": {"lease": "2s"}}
    config = configure(rig, database, sections, retry={"delay": "1h", "max_delay": "1h"})
    if has_job_with_state:
        config["jobs"]["receipt"]["write"] = ["receipts"]
    daemon = rig.start(config)
    rig.cli("state", "set", "other", "1")
    rig.publish({"name": "one", "write": ["a"], "read": [], "fail": 1, "gate": "one"})
    rig.handler.open("one")
    daemon.wait_settled("retried")
    rig.handler.close("one")

    with server.emptied():
        daemon.wait_metric("state_lost", 1)
        rig.cli("delayed", "run", rig.queue)
        commit(database, claim_of(rig, "one", run=2))
        rig.handler.open("one")
        wait_for("its locks to go", lambda: not rig.redis.keys(f"{{{rig.namespace}}}:lock:*"))

    send(rig, "two")
    rig.handler.wait_started(name="two")


def test_in_an_ordered_queue_a_retry_keeps_its_place_and_a_commit_frees_it(rig, database):
    queues = {"queues": {rig.queue: {"ordered": True}}}
    daemon = rig.start(configure(rig, database, queues, retry={"delay": "100ms"}))
    send(rig, "one", fail=99)
    send(rig, "two")
    claim_of(rig, "one")
    rig.handler.open("one")
    claim_of(rig, "one", run=2)
    rig.handler.close("one")

    def commits():
        assert not rig.handler.started("two")
        try:
            return commit(database, rig.handler.started("one")[-1].job["claim"]) is None
        except psycopg.Error:
            return False

    wait_for("a claim that stands", commits)
    rig.handler.open("one")
    commit(database, claim_of(rig, "two"))
    rig.handler.open("two")
    wait_for("both", lambda: daemon.settled("done") + daemon.settled("duplicate") == 2)


def test_sweeping_spares_what_a_running_job_needs_and_never_admits_an_old_claim(rig, database):
    old, _, _ = frozen_with(rig, database, "old", write="a")
    send(rig, "new", write="a")
    send(rig, "long", write="b", read="c")
    new, long = claim_of(rig, "new"), claim_of(rig, "long")
    commit(database, new)
    database.sql("UPDATE leasehold.keys SET stamped_at = now() - interval '1 day'")
    database.sql(
        "UPDATE leasehold.claims SET issued_at = now() - interval '1 day' WHERE job = %s",
        old.partition(".")[0],
    )

    wait_for("a sweep", lambda: (rows(database, "keys"), rows(database, "claims")) == (2, 1))
    assert refusal(database, old) == "LH002"
    commit(database, long)
