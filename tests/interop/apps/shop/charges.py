"""Ways to charge 100. Those that call `fail_once` raise on their first run."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psycopg
import psycopg2
from celery import signature
from django.db import connections, transaction

import leasehold

CHARGE = "UPDATE accounts SET balance = balance - 100"


def sql(statement, *values, using="bank"):
    with connections[using].cursor() as cursor:
        cursor.execute(statement, values)


def note_committed_balance():
    with psycopg.connect(os.environ["APP_DATABASE"]) as outside:
        [balance] = outside.execute("SELECT balance FROM accounts").fetchone()
    with open("seen.notes", "a") as file:
        file.write(f"{balance}\n")


def is_first_run():
    mark = Path("has run")
    is_first = not mark.exists()
    mark.touch()
    return is_first


def fail_once():
    if is_first_run():
        raise ValueError("the first run fails")


def unchanged():
    sql(CHARGE)
    transaction.on_commit(note_committed_balance, using="bank")
    fail_once()


def defers_once():
    sql(CHARGE)
    transaction.on_commit(note_committed_balance, using="bank")
    if is_first_run():
        raise leasehold.Defer(0)


def tries_checkpoints():
    """The task's transaction is open, so neither checkpoint may be saved."""
    job = leasehold.current()
    assert job.checkpoint is None
    sql(CHARGE)
    transaction.on_commit(note_committed_balance, using="bank")
    if is_first_run():
        raise leasehold.Defer(0, checkpoint="charged")
    with suppress(leasehold.CheckpointError):
        job.save_checkpoint("charged")
        sql(CHARGE)


def with_a_durable_block():
    with transaction.atomic("bank", durable=True):
        sql(CHARGE)
        transaction.on_commit(note_committed_balance, using="bank")
    fail_once()


def overtaken_once():
    sql(CHARGE)
    transaction.on_commit(note_committed_balance, using="bank")
    if is_first_run():
        with psycopg.connect(os.environ["APP_DATABASE_OWNER"]) as owner:
            owner.execute("DELETE FROM leasehold.claims")


def commits_on_an_autocommit_cursor():
    sql(CHARGE)
    fail_once()
    leasehold.current().commit(connections["bank"].cursor())
    note_committed_balance()


def commits_in_its_own_block():
    with transaction.atomic("bank"), connections["bank"].cursor() as cursor:
        sql(CHARGE)
        leasehold.current().commit(cursor)
        fail_once()
    note_committed_balance()


def commits_in_sql():
    with transaction.atomic("bank"):
        with transaction.atomic("bank"):
            sql(CHARGE)
            sql("SELECT leasehold.commit(%s)", leasehold.current().claim)
        fail_once()
    note_committed_balance()


def uses_job_transaction():
    with leasehold.current().transaction(connections["bank"]):
        sql(CHARGE)
        fail_once()
    note_committed_balance()


def turns_autocommit_off():
    transaction.set_autocommit(False, "bank")
    try:
        sql(CHARGE)
        fail_once()
        leasehold.current().commit(connections["bank"].cursor())
        transaction.commit("bank")
    finally:
        transaction.rollback("bank")
        transaction.set_autocommit(True, "bank")
    note_committed_balance()


def commits_on_its_own_connection():
    with psycopg.connect(os.environ["APP_DATABASE"]) as own:
        own.execute(CHARGE)
        fail_once()
        leasehold.current().commit(own)
    note_committed_balance()


def commits_in_sql_on_its_own_connection():
    with psycopg.connect(os.environ["APP_DATABASE"]) as own:
        own.execute(CHARGE)
        fail_once()
        own.execute("SELECT leasehold.commit(%s)", [leasehold.current().claim])
    note_committed_balance()


def writes_to_both_databases():
    sql("INSERT INTO visits VALUES (1)", using="default")
    unchanged()


def commits_on_its_own_autocommit_connection():
    with psycopg.connect(os.environ["APP_DATABASE"], autocommit=True) as own:
        own.execute(CHARGE)
        leasehold.current().commit(own)


def dies_after_its_commit():
    sql(CHARGE)
    transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL), using="bank")


def kills_the_daemon_after_its_commit():
    def kill_daemon():
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()

    sql(CHARGE)
    transaction.on_commit(kill_daemon, using="bank")


def raises_after_its_commit():
    sql(CHARGE)
    transaction.on_commit(lambda: 1 / 0, using="bank")


def raises_after_its_own_commit():
    with transaction.atomic("bank"):
        sql(CHARGE)
        leasehold.current().commit(connections["bank"].cursor(), "charged")
    raise ValueError("too late")


def raises_after_a_commit_on_its_own_connection():
    with psycopg.connect(os.environ["APP_DATABASE"]) as own:
        own.execute(CHARGE)
        leasehold.current().commit(own, "charged")
    raise ValueError("too late")


def waits_in_the_database():
    with psycopg2.connect(os.environ["APP_DATABASE"]) as own:
        own.cursor().execute("SELECT pg_sleep(600)")


def sends_a_follow_up():
    job = leasehold.current()
    with job.transaction(connections["bank"]):
        sql(CHARGE)
        job.enqueue(signature("tasks.record", ("sent",), {"to": "follow-ups"}))
        fail_once()
