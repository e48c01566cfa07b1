"""A handler that forgets `leasehold.commit`, or calls it under autocommit, does harm once."""

import json
import signal
import subprocess
import sys

import psycopg
import pytest

from rig import Rig, holds_for, wait_for
from rig.console import Console
from stepping import DONE, Stepper
from test_database import claim_of, commit, configure, frozen_with, refusal, rows, send

CHARGE = "UPDATE accounts SET balance = balance - 100"
NO_WRITE = f"{CHARGE} WHERE false"
CALL = "SELECT leasehold.commit('{claim}')"


@pytest.fixture
def accounts(database):
    database.sql("CREATE TABLE accounts AS SELECT 1000 AS balance")
    return lambda: database.value("SELECT balance FROM accounts")


def charging(database, *statements):
    """An `exec` handler that runs each statement under autocommit."""
    script = (
        "import os, sys, psycopg\n"
        "with psycopg.connect(sys.argv[1], autocommit=True) as db:\n"
        " for sql in sys.argv[2:]: db.execute(sql.format(claim=os.environ['LEASEHOLD_CLAIM']))"
    )
    return {"kind": "exec", "command": [sys.executable, "-c", script, database.url, *statements]}


def letters(rig: Rig):
    return rig.cli_json("dead", "list", rig.queue, "--json")


def test_a_forgotten_call_charges_once_and_is_replayed_only_by_force(rig, database, accounts):
    retry = {"attempts": 15, "delay": "10ms", "max_delay": "10ms"}
    daemon = rig.start(configure(rig, database, handler=charging(database, CHARGE), retry=retry))
    send(rig, "one")
    daemon.wait_settled("dead")

    [letter] = letters(rig)
    assert (accounts(), letter["reason"], letter["attempts"]) == (900, "uncommitted", 1)
    assert "its writes may be in the database" in letter["error"]
    said = rig.cli("dead", "replay", rig.queue).stderr
    assert "Replayed 0 of 1" in said
    assert "--force" in said
    assert (accounts(), letters(rig)) == (900, [letter])

    assert "Replayed 1 of 1" in rig.cli("dead", "replay", rig.queue, "--force").stderr
    daemon.wait_settled("dead", 2)
    assert accounts() == 800


@pytest.mark.parametrize(
    "script",
    [
        {"add": 1},
        {"reply": {"enqueue": [{"job": "unknown", "payload": 1}]}},
        {"reply": {"enqueue": 5}},
        {"reply": {"result": "x" * 2000}},
    ],
    ids=["state", "unknown job", "malformed", "too large"],
)
def test_done_with_no_commit_is_not_retried_for_a_fault_in_its_reply(rig, database, script):
    daemon = rig.start(configure(rig, database, {"bounds": {"reply": "1KiB"}}))
    rig.handler.open("one")
    send(rig, "one", **script)

    daemon.wait_settled("dead")
    assert (letters(rig)[0]["reason"], len(rig.handler.started())) == ("uncommitted", 1)


def test_done_with_no_commit_is_not_run_again_after_its_lease_and_its_claim_are_lost(rig, database):
    _, first, _ = frozen_with(rig, database, "old")
    send(rig, "new")
    commit(database, claim_of(rig, "new"))
    rig.handler.open("old")
    rig.handler.wait_finished(1, "old")
    first.signal(signal.SIGCONT)

    first.wait_settled("dead")
    assert first.logs("dead letters", reason="uncommitted")
    assert len(rig.handler.started("old")) == 1


def test_the_console_replays_a_job_that_may_have_taken_effect_only_by_force(rig: Rig):
    console = Console(rig)
    rig.amqp.declare(rig.dead_queue, delivery_limit=1_000_000_000)
    for reason in ("uncommitted", "maybe_done", "rejected"):
        rig.amqp.publish(rig.dead_queue, {"name": reason}, headers={"leasehold-reason": reason})

    answer = console.post("dead/replay", queue=rig.queue)
    assert (answer["replayed"], answer["needs_force"]) == (1, 2)
    assert [run.name for run in rig.handler.wait_finished()] == ["rejected"]
    assert console.call("dead/replay", {"queue": rig.queue, "force": "no"})[0] == 422

    search = console.get("dead", queue=rig.queue)["search"]
    assert console.post("dead/replay", search=search, force=True) == {"replayed": 2}
    assert len(rig.handler.wait_finished(3)) == 3


def test_autocommit_counts_as_done_and_holds_the_jobs_of_its_name_until_a_restart(
    rig, database, accounts
):
    config = configure(rig, database, handler=charging(database, CHARGE, CALL))
    daemon = rig.start(config)
    for name in ("one", "two", "three"):
        send(rig, name)

    daemon.wait_settled("done", job_name="work")
    status, said = daemon.get("/readyz")
    assert status == 503
    assert 'the jobs named "work" wait' in said
    assert "under autocommit" in said
    rig.publish({}, type="receipt", message_id="free")
    daemon.wait_settled("done", job_name="receipt")
    holds_for("one charge", lambda: accounts() == 900, 1)
    assert daemon.stop() == 0

    mended = charging(database, "BEGIN", CHARGE, CALL, "COMMIT")
    daemon = rig.start(configure(rig, database, handler=mended, retry={"attempts": 1}))
    daemon.wait_settled("done", 2)
    assert (accounts(), daemon.is_ready(), letters(rig)) == (700, True, [])


def test_try_names_autocommit(rig, database, accounts):
    configure(rig, database, handler=charging(database, CHARGE, CALL))
    payload = json.dumps({"name": "one", "write": [], "read": []})

    assert "under autocommit" in rig.cli("try", "work", payload, expect=1).stderr
    assert accounts() == 900


def simple(url, statements):
    with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.ClientCursor) as db:
        for statement in statements:
            db.execute(statement)


def extended(url, statements):
    with psycopg.connect(url, autocommit=True) as db:
        for statement in statements:
            db.execute(statement, prepare=True)


def pipelined(url, statements):
    with psycopg.connect(url, autocommit=True) as db, db.pipeline():
        for statement in statements:
            db.execute(statement)


def psql(url, statements):
    script = "".join(f"{statement};\n" for statement in statements)
    command = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", url]
    subprocess.run(command, input=script, text=True, check=True, capture_output=True)


def one_string(url, statements):
    simple(url, ["; ".join(statements)])


ONE_BY_ONE = [simple, extended, psql]
EVERY_WAY = [*ONE_BY_ONE, pipelined, one_string]
# The statements, the ways to send them, and whether that is autocommit.
USES = [
    ([CHARGE, CALL], ONE_BY_ONE, True),
    ([CALL], EVERY_WAY, True),
    (["""/* app */ select * from "leasehold"."commit" ('{claim}', '{{}}')"""], ONE_BY_ONE, True),
    (["BEGIN", CHARGE, CALL, "COMMIT"], EVERY_WAY, False),
    (["BEGIN", CALL, "COMMIT"], EVERY_WAY, False),
    (["BEGIN", CALL, "/* app */ end"], EVERY_WAY, False),
    (["BEGIN", "SET CONSTRAINTS ALL IMMEDIATE", CALL, "COMMIT"], EVERY_WAY, False),
    (["BEGIN", "SAVEPOINT a", CALL, "SET CONSTRAINTS ALL IMMEDIATE", "COMMIT"], EVERY_WAY, False),
    ([CHARGE, CALL], [pipelined, one_string], False),
    ([NO_WRITE, CALL], [pipelined, one_string], False),
    ([CALL, CHARGE], [pipelined, one_string], False),
    ([f"WITH charged AS ({CHARGE}) {CALL}"], ONE_BY_ONE, False),
    ([f"WITH charged AS ({NO_WRITE}) {CALL}"], ONE_BY_ONE, False),
    (["SELECT skip_charge('{claim}')"], ONE_BY_ONE, False),
    (["DO $$ BEGIN PERFORM leasehold.commit('{claim}'); END $$"], ONE_BY_ONE, False),
]


def test_only_a_call_that_is_a_transaction_by_itself_is_taken_for_autocommit(
    rig, database, accounts
):
    body = "LANGUAGE sql AS 'SELECT leasehold.commit($1)'"
    database.sql(f"CREATE FUNCTION skip_charge(text) RETURNS bool {body}")
    cases = [(sql, way, expected) for sql, ways, expected in USES for way in ways]
    names = [f"job{number}" for number in range(len(cases))]
    config = configure(rig, database, {"pool": {"concurrency": len(cases)}})
    template = config["jobs"].pop("work") | {"handler": "shared"}
    config["handlers"] = {"shared": rig.handler.config()}
    config["jobs"] |= {name: template | {"type": name} for name in names}
    daemon = rig.start(config)
    for name in names:
        rig.publish({"name": name, "write": [], "read": [], "gate": "all"}, type=name)

    for name, (statements, way, _) in zip(names, cases, strict=True):
        way(database.url, [sql.format(claim=claim_of(rig, name)) for sql in statements])
    rig.handler.open("all")
    wait_for("all to be done", lambda: daemon.settled("done") == len(cases))

    said = daemon.get("/readyz")[1]
    found = [(*case[:2], f'"{name}"' in said) for name, case in zip(names, cases, strict=True)]
    assert found == cases


def test_a_job_that_ignores_its_cancel_cannot_commit_while_its_child_finishes_others(rig, database):
    stepper = Stepper(rig)
    work = stepper.job(["stop"], {"in_flight": 2}, database="main")
    daemon = rig.start(rig.config(databases={"main": {"url": database.url}}, jobs={"work": work}))
    rig.publish({"id": "neighbour"})
    rig.publish({"id": "stuck", "on_stop": {"stopping": True}})
    claim, neighbours_claim = (stepper.run(each)["claim"] for each in ("stuck", "neighbour"))
    rig.cli("cancel", "work", "stuck")

    wait_for("its claim to be revoked", lambda: rows(database, "claims") == 1)
    refusal(database, claim)
    commit(database, neighbours_claim)
    stepper.step("neighbour", DONE)
    daemon.wait_settled("cancelled")
    daemon.wait_settled("done")
