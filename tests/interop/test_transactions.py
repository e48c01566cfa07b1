"""`job.transaction` and `job.commit`, with each PostgreSQL library."""

import json
import sys

import pytest

from rig import BINARY, wait_for
from rig.postgres import Database

FUNCTIONS = [
    *("charge", "charge_async", "commits_early", "runs_its_block_twice"),
    *("commits_by_hand", "commits_by_hand_async", "only_commits"),
    *("checkpoints_in_its_block", "defers_from_its_block"),
]
SQLALCHEMY = ["connection psycopg", "connection psycopg2", "session psycopg", "session psycopg2"]
SYNCHRONOUS = ["psycopg", "psycopg2", "django", *SQLALCHEMY, "scoped psycopg"]
ASYNCHRONOUS = ["psycopg", "asyncpg"] + [each.replace("psycopg2", "asyncpg") for each in SQLALCHEMY]


class Bank:
    """One daemon for all tests, and an account that each test starts at 1,000."""

    def __init__(self, project, database):
        self.project, self.rig, self.database = project, project.rig, database
        database.install(BINARY)
        database.sql("CREATE TABLE accounts AS SELECT 'ada' AS name, 0 AS balance")
        job = {"database": "main", "id": "${properties.message_id}", "write": "ada"}
        retry = {"attempts": 4, "delay": "10ms"}
        config = self.rig.config(
            databases={"main": {"url": database.url}},
            handlers={"app": {"kind": "process", "command": [sys.executable, "drivers.py"]}},
            defaults={"queue": self.rig.queue, "handler": "app", "retry": retry},
            jobs={"work": None, "receipt": {"type": "receipt"}}
            | {name: job | {"type": name} for name in FUNCTIONS},
        )
        urls = {"APP_DATABASE": database.url, "APP_DATABASE_OWNER": database.owner_url}
        self.daemon = self.rig.start(config, env=project.env | urls)

    def run(self, function, driver, autocommit, expect=0):
        order = json.dumps({"driver": driver, "autocommit": autocommit})
        return self.rig.cli("enqueue", function, order, "--wait", expect=expect).stdout

    def dead_letter(self, function, driver, autocommit):
        self.run(function, driver, autocommit, expect=1)
        return self.rig.amqp.take(self.rig.dead_queue)[0].headers

    def balance(self):
        return self.database.value("SELECT balance FROM accounts")

    def receipts(self, count):
        wait_for("the receipts", lambda: len(self.project.notes("receipts")) >= count)
        return sorted(self.project.notes("receipts"))


@pytest.fixture(scope="module")
def shared_bank(shared_project, postgres):
    return Bank(shared_project, Database(postgres))


@pytest.fixture
def bank(shared_bank):
    shared_bank.database.sql("UPDATE accounts SET balance = 1000")
    (shared_bank.rig.folder / "receipts.notes").unlink(missing_ok=True)
    return shared_bank


@pytest.mark.parametrize("autocommit", [True, False], ids=["autocommit", "manual"])
@pytest.mark.parametrize(
    ("function", "driver"),
    [("charge", each) for each in SYNCHRONOUS] + [("charge_async", each) for each in ASYNCHRONOUS],
)
def test_of_three_runs_only_the_last_takes_effect(bank, function, driver, autocommit):
    assert json.loads(bank.run(function, driver, autocommit)) == {"attempt": 2}

    assert bank.balance() == 900
    assert bank.receipts(1) == [driver]
    stored = bank.database.value("SELECT outputs FROM leasehold.done ORDER BY committed_at DESC")
    assert (stored["result"], len(stored["enqueue"])) == ({"attempt": 2}, 1)


@pytest.mark.parametrize("autocommit", [True, False], ids=["autocommit", "manual"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "django", *SQLALCHEMY])
def test_a_commit_inside_the_block_writes_nothing(bank, driver, autocommit):
    bank.dead_letter("commits_early", driver, autocommit)
    assert bank.balance() == 1000


def test_a_block_that_is_run_again_sends_each_message_once(bank):
    bank.run("runs_its_block_twice", "psycopg", False)

    assert bank.balance() == 900
    assert bank.receipts(2) == ["before the block", "in the block"]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "django", "session psycopg"])
def test_commit_works_in_a_transaction_and_is_never_retried_outside_one(bank, driver):
    bank.run("commits_by_hand", driver, False)
    assert bank.balance() == 900

    assert bank.dead_letter("commits_by_hand", driver, True)["leasehold-reason"] == "uncommitted"
    assert bank.balance() == 800
    bank.daemon.wait_log("job.commit was called outside a transaction")


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg", "session asyncpg"])
def test_commit_on_an_asynchronous_connection_is_never_retried(bank, driver):
    letter = bank.dead_letter("commits_by_hand_async", driver, True)

    assert (letter["leasehold-reason"], bank.balance()) == ("uncommitted", 900)
    bank.daemon.wait_log("async with job.transaction")


@pytest.mark.parametrize("autocommit", [True, False], ids=["autocommit", "manual"])
def test_commit_may_be_the_first_statement_of_its_transaction(bank, autocommit):
    assert json.loads(bank.run("only_commits", "psycopg2", autocommit)) == "committed"


@pytest.mark.parametrize("function", ["checkpoints_in_its_block", "defers_from_its_block"])
def test_a_checkpoint_is_refused_inside_the_block(bank, function):
    error = bank.dead_letter(function, "psycopg", True)["leasehold-error"]
    assert "cannot save a checkpoint inside its transaction" in error


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_coroutines_that_share_a_connection_take_turns(project, database, driver):
    rig = project.rig
    database.sql("CREATE TABLE accounts AS SELECT 0 AS balance")
    handler = {"kind": "process", "command": [sys.executable, "one_connection.py"], "in_flight": 30}
    work = {"queue": rig.queue, "database": "main", "id": "${properties.message_id}"}
    config = rig.config(
        databases={"main": {"url": database.url}}, jobs={"work": work | {"handler": handler}}
    )
    daemon = rig.start(config, env=project.env | {"APP_DATABASE": database.url})
    for number in range(30):
        rig.publish(driver, message_id=str(number))

    daemon.wait_settled("done", 30)
    assert (daemon.settled("retried"), database.value("SELECT balance FROM accounts")) == (0, 30)
