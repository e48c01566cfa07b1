"""A batch with a `database`. Its handler waits at a gate while the test is its transaction."""

import json
import signal
import sys
from pathlib import Path

import psycopg
import pytest

from rig import ROOT, Rig, holds_for, wait_for
from shared import BATCH_HANDLER, event, events_queue
from test_database import commit, lose_redis, refusal, rows

LEDGER = Path(__file__).with_name("batch_ledger.py")


def configure(rig: Rig, database, size=3, command=None, sections=None, **settings):
    command = command or [sys.executable, "-IS", str(BATCH_HANDLER), str(rig.folder / "calls")]
    job = {
        "queue": rig.queue,
        "id": "${payload.n}",
        "write": "${payload.key}",
        "database": "main",
        "batch": {"size": size, "wait": "3s"},
        "retry": {"attempts": 2, "delay": "100ms"},
        "publish_to": "amq.direct",
        "handler": {"kind": "process", "command": command, "processes": 2},
    }
    databases = {"main": {"url": database.url}}
    return rig.config(databases=databases, jobs={"work": job | settings}, **sections or {})


def send(rig: Rig, *numbers, gate="gate", scripts=None):
    if not rig.amqp.exists(rig.queue):
        rig.amqp.declare(rig.queue)
    gated = {"gate": str(rig.folder / gate)}
    payloads = [{"n": n, "key": f"k{n}", **gated, **(scripts or {}).get(n, {})} for n in numbers]
    rig.amqp.publish_all(rig.queue, payloads)


def calls(rig: Rig):
    log = rig.folder / "calls"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def call(rig: Rig, number=1):
    """The claim of a call, and the numbers of its jobs."""
    found = wait_for(f"call {number}", lambda: calls(rig)[number - 1 : number])[0]
    return found["claim"], [job["payload"]["n"] for job in found["jobs"]]


def result(rig: Rig, number):
    return rig.cli("result", "work", str(number)).stdout.strip()


def test_one_claim_commits_each_job_with_its_own_result_and_sends_the_messages_once(rig, database):
    events = events_queue(rig)
    send(rig, 0, 1, 2)
    daemon = rig.start(configure(rig, database))
    claim, numbers = call(rig)
    assert numbers == [0, 1, 2]
    results = ["a\0~0\\u", None, {"half": "\ud83d"}]
    outputs = json.dumps({"results": results, "publish": [event(events, "\0")]})
    with database.transaction() as transaction:
        transaction.execute("SELECT leasehold.commit(%s, %s)", (claim, outputs))
    assert refusal(database, claim) == "LH002"
    daemon.kill()
    lose_redis(rig)

    rig.start().wait_settled("duplicate", 3)
    assert [json.loads(result(rig, number)) for number in numbers] == results
    assert (rig.amqp.take(events)[0].payload, rig.amqp.depth(events)) == ("\0", 0)
    assert (len(calls(rig)), database.value("SELECT count(expires_at) FROM leasehold.done")) == (
        1,
        3,
    )


@pytest.mark.parametrize("ending", [{}, {"spoils": True}])
def test_the_jobs_that_the_commit_lists_as_failed_fail_alone(rig, database, ending):
    send(rig, 0, 1, 2, scripts={2: ending})
    daemon = rig.start(configure(rig, database, retry={"delay": "1h"}))
    failed = [{"index": 0, "outcome": "reject", "error": "no stock"}, {"index": 2}]
    commit(database, call(rig)[0], {"failed": failed})
    assert refusal(database, call(rig)[0]) == "LH002"
    # This is a revocation whose answer the daemon has not got.
    requests = "SELECT json_agg(json_build_object('token', token, 'records', ARRAY[job]))"
    database.sql(f"SELECT leasehold.revoke(({requests} FROM leasehold.claims))")
    (rig.folder / "gate").touch()

    for outcome in ("done", "dead", "retried"):
        daemon.wait_settled(outcome)
    [letter] = rig.amqp.take(rig.dead_queue)
    assert (letter.payload["n"], letter.headers["leasehold-error"]) == (0, "no stock")
    assert (rows(database, "done"), len(calls(rig))) == (1, 1)


def test_a_later_claim_for_a_job_that_has_failed_does_not_hide_that_failure(rig, database):
    send(rig, 0, 1, 2)
    config = configure(rig, database, sections={"queues": {rig.queue: {"prefetch": 3}}})
    first = rig.start(config)
    commit(database, call(rig)[0], {"failed": [{"index": 1, "outcome": "defer", "after": "1h"}]})
    first.signal(signal.SIGSTOP)
    lose_redis(rig)
    rig.start()
    rig.publish({"n": 1, "key": "k1", "gate": str(rig.folder / "never")})
    call(rig, 2)

    (rig.folder / "gate").touch()
    wait_for("the reply", lambda: (rig.folder / "calls.replies").exists())
    first.signal(signal.SIGCONT)
    first.wait_settled("deferred")
    assert first.settled("dead") == 0


@pytest.mark.parametrize("reply", [{}, {"results": ["too few"]}])
def test_a_failure_that_only_the_reply_has_is_a_dead_letter_and_is_not_run_again(
    rig, database, reply
):
    send(rig, 0, 1, 2, scripts={1: {"fails": "retry", "reply": reply}})
    daemon = rig.start(configure(rig, database))
    commit(database, call(rig)[0])
    (rig.folder / "gate").touch()

    daemon.wait_settled("done", 2)
    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.payload["n"] == 1
    assert "give `failed` to leasehold.commit" in letter.headers["leasehold-error"]
    assert len(calls(rig)) == 1


def test_outputs_that_do_not_fit_the_batch_are_refused_and_no_commit_makes_dead_letters(
    rig, database
):
    send(rig, 0, 1, 2)
    daemon = rig.start(configure(rig, database))
    claim, _ = call(rig)
    entries = [[{"index": 3}], [{"index": -1}], [{"index": 0.5}], [{"index": 0}] * 2, [0]]
    entries.append([{"index": 0, "outcome": "done"}])
    for outputs in [{"results": [1, 2]}, *({"failed": each} for each in entries)]:
        assert refusal(database, claim, outputs) == "22023", outputs
    all_failed = {"failed": [{"index": index} for index in range(3)], "publish": [event("a", 1)]}
    assert refusal(database, claim, all_failed) == "22023"
    with pytest.raises(psycopg.Error, match="each at most once"):
        database.sql("SELECT leasehold.commit(%s, %s)", claim, '{"failed": [], "failed": []}')
    (rig.folder / "gate").touch()

    daemon.wait_settled("dead", 3)
    reasons = {letter.headers["leasehold-reason"] for letter in rig.amqp.take(rig.dead_queue, 3)}
    assert (reasons, refusal(database, claim)) == ({"uncommitted"}, "LH002")


@pytest.mark.parametrize("rival", [{"n": 9, "key": "k1"}, {"n": 1, "key": "other"}])
def test_a_later_claim_on_one_key_or_one_job_voids_the_whole_batch(rig, database, rival):
    send(rig, 0, 1, 2)
    # The window is full, so the rival is not delivered to the replica that freezes.
    first = rig.start(configure(rig, database, sections={"queues": {rig.queue: {"prefetch": 3}}}))
    claim, _ = call(rig)
    first.signal(signal.SIGSTOP)
    lose_redis(rig)
    rig.start()
    rig.publish(rival | {"gate": str(rig.folder / "gate")})
    later, _ = call(rig, 2)

    assert refusal(database, claim) == "LH002"
    commit(database, later)
    assert rows(database, "done") == 1


def test_jobs_that_only_the_database_knows_as_done_are_left_out_of_the_batch(rig, database):
    send(rig, 1)
    with rig.start(configure(rig, database)) as first:
        commit(database, call(rig)[0])
        (rig.folder / "gate").touch()
        first.wait_settled("done")
        first.stop()
    lose_redis(rig)
    send(rig, 0, 1, 2, gate="later")
    rig.start().wait_settled("duplicate")
    assert call(rig, 2)[1] == [0, 2]


def test_on_an_ordered_queue_no_later_job_sends_before_the_batch_has(rig, database):
    sections = {"queues": {rig.queue: {"ordered": True}}, "locks": {"lease": "2s"}}
    exchange, events = f"{rig.namespace}-late", events_queue(rig)
    send(rig, 0, 1)
    first = rig.start(
        configure(rig, database, 2, sections=sections, publish_to=exchange, remember="1ms")
    )
    claim, [_, not_the_sender] = call(rig)
    commit(database, claim, {"publish": [event(events, "first") | {"exchange": exchange}]})
    first.kill()
    rig.publish({"n": 2, "key": f"k{not_the_sender}", "gate": str(rig.folder / "gate")})

    second = rig.start(ready=False)
    wait_for("the sender's mate to wait", lambda: second.settled("deferred") >= 2)
    holds_for("the later job to wait", lambda: len(calls(rig)) == 1, 4)
    with rig.amqp.channel() as channel:
        channel.exchange_declare(exchange, arguments={"alternate-exchange": "amq.direct"})
        assert call(rig, 2)[1] == [2]
        assert rig.amqp.depth(events) == 1
        channel.exchange_delete(exchange)


@pytest.mark.parametrize("after_dead", ["halt", "continue"])
def test_messages_that_cannot_be_sent_hold_the_keys_of_the_whole_batch(rig, database, after_dead):
    sections = {"queues": {rig.queue: {"ordered": True, "after_dead": after_dead}}}
    send(rig, 0, 1)
    # Each wait for the sender ends in a batch that cannot fill, so that must not wait long.
    batch = {"size": 2, "wait": "1s"}
    daemon = rig.start(configure(rig, database, sections=sections, batch=batch))
    claim, [_, not_the_sender] = call(rig)
    commit(database, claim, {"enqueue": [{"job": "absent"}]})
    rig.publish({"n": 2, "key": f"k{not_the_sender}", "gate": str(rig.folder / "never")})
    (rig.folder / "gate").touch()

    wait_for("the sender to die", lambda: daemon.settled("dead") >= 1)
    assert len(calls(rig)) == 1
    wait_for("the other to die", lambda: daemon.settled("dead") == 2, timeout=90)
    if after_dead == "continue":
        assert call(rig, 2)[1] == [2]
    else:
        holds_for("the later job to wait", lambda: len(calls(rig)) == 1, 1.5)
    assert rows(database, "claims") == (2 if after_dead == "continue" else 0)


def ledger(rig: Rig, database, **settings):
    database.sql("CREATE TABLE entries (place serial, n int, key text)")
    database.sql("GRANT ALL ON entries_place_seq TO app")
    config = configure(rig, database, 100, [sys.executable, str(LEDGER)], **settings)
    config["jobs"]["work"]["batch"]["wait"] = "10ms"
    return config, {"DATABASE_URL": database.url, "PYTHONPATH": str(ROOT / "python")}


@pytest.mark.parametrize("ordered", [False, True])
def test_python_batches_apply_thousands_once_through_kills(rig, database, ordered):
    queues = {rig.queue: {"ordered": ordered, **({"after_dead": "continue"} if ordered else {})}}
    config, env = ledger(rig, database, sections={"queues": queues, "locks": {"lease": "2s"}})
    events = events_queue(rig)
    payloads = [{"n": n, "key": f"k{n % 150}", "events": events} for n in range(3000)]
    payloads[7]["rejects"] = payloads[1500]["rejects"] = payloads[9]["spoils"] = True
    good = [each for each in payloads if not {"rejects", "spoils"} & each.keys()]
    rig.amqp.declare(rig.queue)
    rig.amqp.publish_all(
        rig.queue, [each for it in payloads for each in [it] * (1 + (it["n"] % 10 == 1))]
    )

    def applied():
        return database.sql("SELECT key, n FROM entries ORDER BY key, place")

    for least in (300, 1200):
        with rig.start(config, env=env):
            wait_for("some work", lambda least=least: len(applied()) >= least, timeout=90)
    last = rig.start(config, env=env)
    wait_for("all", lambda: len(applied()) >= len(good), timeout=120, every=0.3)
    wait_for("the end", lambda: not rig.amqp.depth(rig.queue) and not last.metric("held_bytes"))

    expected = sorted((each["key"], each["n"]) for each in good)
    assert (applied() if ordered else sorted(applied())) == expected
    assert result(rig, 8) == "16"
    announced = {message.payload for message in rig.amqp.take(events, rig.amqp.depth(events))}
    assert announced == {each["n"] for each in good}
    wait_for("the dead letters", lambda: rig.amqp.depth(rig.dead_queue) >= 3)
    letters = rig.amqp.take(rig.dead_queue, rig.amqp.depth(rig.dead_queue))
    assert {letter.payload["n"] for letter in letters} == {7, 9, 1500}


def test_try_commits_a_batch_and_shows_what_became_of_each_job(rig, database):
    _, env = ledger(rig, database)
    payloads = [json.dumps({"n": n, "key": "a", "rejects": n == 1}) for n in (0, 1, 2)]
    [report] = rig.cli_json("try", "--json", "work", *payloads, env=env, expect=1)
    assert report["reply"]["results"] == [0, None, 4]
    assert [(each["index"], each["outcome"]) for each in report["reply"]["failed"]] == [
        (1, "reject")
    ]
    assert "has committed" in rig.cli("try", "work", payloads[2], env=env, expect=1).stderr


def test_a_batch_under_autocommit_stops_its_job(rig, database):
    send(rig, 0, 1, 2)
    daemon = rig.start(configure(rig, database))
    with psycopg.connect(database.url, autocommit=True) as connection:
        connection.execute("SELECT leasehold.commit(%s)", [call(rig)[0]])
    (rig.folder / "gate").touch()
    daemon.wait_settled("done", 3)
    daemon.wait_log("under autocommit")
