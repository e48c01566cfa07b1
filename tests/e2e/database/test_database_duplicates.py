"""`remember` is only the window for a producer's duplicates. Our own never commit again.

Each test waits until the job's row in `leasehold.done` has expired and is gone, and empties Redis.
"""

import pytest

from rig import Rig, wait_for
from test_database import RECEIPT, claim_of, commit, configure, lose_redis, rows, send


def forget(rig: Rig, database):
    def is_swept():
        database.sql("SELECT leasehold.sweep(100)")
        return rows(database, "done") == 0

    wait_for("the job's row to expire", is_swept)
    lose_redis(rig)


def finish(rig: Rig, database, name, run, outputs=None):
    """Commits the job's run, lets it answer, and closes its gate for the next run."""
    commit(database, claim_of(rig, name, run), outputs)
    answer(rig, name, run)


def answer(rig: Rig, name, run):
    rig.handler.open_once(name)
    rig.handler.wait_finished(run, name)


@pytest.mark.parametrize("is_retry", [False, True])
def test_a_redelivery_after_remember_is_a_duplicate_and_a_fresh_message_is_a_new_job(
    rig, database, is_retry
):
    proxy = rig.proxy(rig.amqp.url)
    config = configure(rig, database, remember="1ms")
    first = rig.start(config | {"amqp": {"url": proxy.url}})
    send(rig, "one", fail=int(is_retry))
    if is_retry:
        claim_of(rig, "one")
        answer(rig, "one", 1)
    runs = 1 + is_retry
    claim_of(rig, "one", runs)
    proxy.silence()
    finish(rig, database, "one", runs)
    forget(rig, database)
    first.kill()
    proxy.cut()

    second = rig.start(config)
    second.wait_settled("duplicate")
    assert len(rig.handler.started("one")) == runs

    send(rig, "one", fail=int(is_retry))
    assert rig.handler.wait_started(runs + 1, "one")[-1].attempt == 1


@pytest.mark.parametrize("is_sent_twice", [False, True])
def test_the_second_of_two_letters_of_a_job_is_a_duplicate(rig, database, is_sent_twice):
    daemon = rig.start(configure(rig, database, remember="1ms", retry={"attempts": 1}))
    runs = 1 + is_sent_twice
    for run in range(1, runs + 1):
        send(rig, "one", gate="one", sent=run, reply={"outcome": "reject"})
        claim_of(rig, "one", run)
        answer(rig, "one", run)
        daemon.wait_settled("dead", run)
    if not is_sent_twice:
        # A crash between a letter's confirm and the ack leaves it twice.
        [letter] = rig.amqp.take(rig.dead_queue)
        for name in "ab":
            headers = letter.headers | {"leasehold-letter": name}
            rig.amqp.publish(rig.dead_queue, letter.payload, headers=headers)

    rig.cli("dead", "replay", rig.queue, "--limit", "1")
    finish(rig, database, "one", runs + 1, RECEIPT)
    daemon.wait_settled("done", 2)
    assert daemon.stop() == 0
    forget(rig, database)

    daemon = rig.start()
    assert "Replayed 1 of 1" in rig.cli("dead", "replay", rig.queue).stderr
    daemon.wait_settled("duplicate", job_name="work")
    assert daemon.stop() == 0
    assert len(rig.handler.started("one")) == runs + 1
    assert (len(rig.handler.started("receipt")), rig.amqp.depth(rig.queue)) == (1, 0)


def test_a_new_job_with_an_old_id_is_not_taken_for_a_duplicate_when_it_is_retried(rig, database):
    daemon = rig.start(configure(rig, database, remember="1ms", retry={"attempts": 1}))
    send(rig, "one", fail=1)
    claim_of(rig, "one")
    answer(rig, "one", 1)
    daemon.wait_settled("dead")
    rig.cli("dead", "replay", rig.queue)
    finish(rig, database, "one", 2)
    daemon.wait_settled("done")
    assert daemon.stop() == 0
    forget(rig, database)
    assert rows(database, "receipts") == 1

    daemon = rig.start(configure(rig, database, remember="1ms"))
    send(rig, "one", fail=1)
    claim_of(rig, "one", 3)
    answer(rig, "one", 3)
    finish(rig, database, "one", 4)
    daemon.wait_settled("done")

    database.sql("UPDATE leasehold.receipts SET noted_at = now() - interval '367 days'")
    wait_for("old receipts to be swept", lambda: rows(database, "receipts") == 0)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_receipts_go_while_a_replica_runs_and_a_drain_leaves_none(rig, database, is_ordered):
    queues = {"queues": {rig.queue: {"ordered": is_ordered}}}
    daemon = rig.start(configure(rig, database, queues))
    for number, name in enumerate(["early", "last"], 1):
        wait_for("no receipt", lambda: rows(database, "receipts") == 0)
        send(rig, name, fail=1)
        claim_of(rig, name)
        answer(rig, name, 1)
        claim_of(rig, name, 2)
        assert rows(database, "receipts") == 1
        finish(rig, database, name, 2)
        daemon.wait_settled("done", number)

    assert daemon.stop() == 0
    assert rows(database, "receipts") == 0
    assert database.sql("SELECT expires_at IS NOT NULL FROM leasehold.done") == [(True,), (True,)]
