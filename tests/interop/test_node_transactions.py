"""`job.transaction` with the real node-postgres."""

import json
import re

import pytest
from node_project import dead_error, from_guide, notes, open_gate, shared, wait_notes

from rig import ROOT, Rig, wait_for
from rig.postgres import Database

JOB = {"id": "${payload.id}", "database": "main"}
KINDS = ("pool", "client", "lent")
MISTAKES = {
    "throws": "the function has failed",
    "swallows": "PostgreSQL has aborted the transaction",
    "commitsItself": "do not send COMMIT or ROLLBACK",
    "rollsBackItself": "do not send COMMIT or ROLLBACK",
    "savesCheckpoint": "uncommitted writes in job.transaction",
    "defersWithCheckpoint": "uncommitted writes in job.transaction",
    "returnsBigInt": "the result cannot be JSON",
}


def start(rig: Rig, database: Database, script="transactions.mjs", **jobs):
    database.sql("CREATE TABLE entries (id text)")
    config = shared(rig, script, jobs | {"receipt": {}}, databases={"main": {"url": database.url}})
    return rig.start(config, env={"DATABASE_URL": database.url})


def entries(database: Database) -> list[str]:
    return sorted(entry for (entry,) in database.sql("SELECT id FROM entries"))


def enter(rig: Rig, job_id: str, kind: str, ending: str) -> None:
    rig.publish({"id": job_id, "database": kind, "ending": ending}, type="enter")


def is_locked(database: Database) -> bool:
    return database.value("SELECT count(*) FROM pg_locks WHERE relation = 'entries'::regclass") > 0


def test_the_guides_transfer_takes_effect_once(rig, database):
    database.sql((ROOT / "examples/postgres/accounts.sql").read_text())
    (rig.folder / "bank.mjs").write_text(from_guide("js", "// bank.mjs"))
    start(rig, database, "bank.mjs", transfer=JOB)
    order = {"id": "t-1", "from": "ada", "to": "bob", "amount": 5}

    for _ in range(2):
        assert rig.cli_json("enqueue", "transfer", json.dumps(order), "--wait") == [{"left": "95"}]
    rig.publish(order | {"id": "t-2", "amount": 96}, type="transfer")

    assert dead_error(rig) == "ada has too little"
    assert dict(database.sql("SELECT * FROM accounts")) == {"ada": 95, "bob": 105}


def test_jobs_at_once_commit_or_roll_back_each_by_itself(rig, database):
    daemon = start(rig, database, enter=JOB)
    jobs = [
        {"id": f"{kind} {n} {ending}", "database": kind, "ending": ending}
        for n, mistake in enumerate(MISTAKES)
        for ending in (mistake, "commits")
        for kind in KINDS
    ]

    rig.amqp.publish_all(rig.queue, jobs, type="enter")

    good = sorted(job["id"] for job in jobs if job["ending"] == "commits")
    for letter in rig.amqp.take(rig.dead_queue, len(jobs) - len(good)):
        assert MISTAKES[letter.payload["ending"]] in letter.headers["leasehold-error"]
    daemon.wait_settled("done", len(good), job_name="receipt")
    assert entries(database) == sorted(notes(rig, "receipts")) == good
    assert rig.cli_json("result", "enter", good[0]) == ["stored"]


def test_a_lost_connection_fails_only_its_job(rig, database):
    start(rig, database, enter=JOB)

    enter(rig, "lost", "pool", "losesConnection")

    assert dead_error(rig).startswith("error: terminating connection")
    payload = {"id": "next", "database": "pool", "ending": "commits"}
    assert rig.cli_json("enqueue", "enter", json.dumps(payload), "--wait") == ["stored"]


def test_a_query_that_comes_after_the_rollback_writes_nothing(rig, database):
    start(rig, database, enter=JOB)
    enter(rig, "failed", "client", "leavesQuery")
    assert "another branch has failed" in dead_error(rig)

    open_gate(rig, "late")

    assert "after the end of job.transaction" in wait_notes(rig, "late")[0]
    assert entries(database) == []


@pytest.mark.parametrize("kind", ["pool", "client"])
def test_a_stop_rolls_back_at_once_and_refuses_further_queries(rig, database, kind):
    daemon = start(rig, database, enter=JOB, bystander={})
    # A child with no other job would be killed 2 s after the stop, which rolls back too.
    rig.publish({}, type="bystander")
    enter(rig, "stopped", kind, "goesOn")
    wait_notes(rig, "waiting")
    assert is_locked(database)

    rig.cli("cancel", "enter", "stopped")

    wait_for("the rollback", lambda: not is_locked(database))
    open_gate(rig, "late")
    assert wait_notes(rig, "late") == ["the job was stopped: cancel"]
    daemon.wait_settled("cancelled")
    assert entries(database) == []


def test_a_stop_ends_a_job_that_waits_for_a_query_of_the_pool(rig, database):
    start(rig, database, enter=JOB | {"timeout": "1s"})

    enter(rig, "slow", "pool", "sleeps")

    # A job that had to be killed would have given no error. A slow one may not reach its query.
    assert re.search("Connection terminated|the job was stopped", dead_error(rig))
    assert entries(database) == []


@pytest.mark.parametrize("dies", [False, True])
def test_a_second_try_sends_its_messages_once_even_if_the_process_then_dies(rig, database, dies):
    daemon = start(rig, database, again=JOB)

    result = rig.cli_json("enqueue", "again", json.dumps({"id": "a", "dies": dies}), "--wait")

    assert result == [{"transaction_isolation": "serializable"}]
    assert wait_notes(rig, "receipts") == entries(database) == ["a"]
    assert daemon.stop() == 0
    assert (notes(rig, "receipts"), rig.amqp.depth(rig.queue)) == (["a"], 0)


def test_a_batch_commits_all_its_jobs_but_those_that_it_has_failed(rig, database):
    daemon = start(rig, database, batch=JOB | {"batch": {"size": 3, "wait": "20s"}})

    rig.amqp.publish_all(rig.queue, [{"id": name} for name in ("a", "bad", "c")], type="batch")

    assert dead_error(rig) == "sold out"
    daemon.wait_settled("done", 4)
    assert entries(database) == sorted(notes(rig, "receipts")) == ["a", "c"]
    assert rig.cli_json("result", "batch", "c") == [1]
