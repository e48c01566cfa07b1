"""Transfers between rows of a PostgreSQL that each run starts for itself, with its own defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from benches import measures
from benches.contenders import JOB, PROGRAMS, Celery, Leasehold, Stage
from benches.fleet import RunError
from benches.run import Run
from rig.postgres import Database, Postgres

# Of the handler, and of Celery. Each has one connection, and waits for the disk at each commit.
PROCESSES = 4
TABLES = """
CREATE TABLE accounts (name text PRIMARY KEY, balance bigint NOT NULL DEFAULT 0);
CREATE TABLE inbox (id bigint PRIMARY KEY);
"""
ACCOUNTS = """
INSERT INTO accounts
SELECT prefix || n FROM unnest('{account:,payee:account:}'::text[]) prefix, generate_series(0, %s) n
UNION ALL SELECT 'hot'
"""


@dataclass(frozen=True)
class LeaseholdLedger(Leasehold):
    """With `is_protected` off, the job has no `database`, and the handler is otherwise the same."""

    python: bool = True
    is_protected: bool = True
    url: str = ""

    def adapt(self, stage: Stage, config: dict[str, Any]) -> None:
        job = config["jobs"][JOB]
        job |= {"id": "${payload.n}", "write": ["${payload.key}", "payee:${payload.to}"]}
        job["handler"]["command"][2] = "benches.workers.leasehold_ledger"
        job["handler"] |= {"processes": PROCESSES, "in_flight": 16}
        if self.is_protected:
            job["database"], config["databases"] = "main", {"main": {"url": self.url}}

    def environment(self, stage: Stage) -> dict[str, str]:
        return super().environment(stage) | {"BENCH_DATABASE_URL": self.url}


@dataclass(frozen=True)
class CeleryLedger(Celery):
    """An inbox table and SELECT FOR UPDATE, as a careful user writes them."""

    replicas: int = PROCESSES
    url: str = ""

    def environment(self, stage: Stage) -> dict[str, str]:
        return super().environment(stage) | {"BENCH_DATABASE_URL": self.url}

    def commands(self, stage: Stage) -> list[list[str]]:
        plain = super().commands(stage)
        return [[word.replace("celery_app", "celery_ledger") for word in each] for each in plain]


@contextmanager
def with_database(run: Run) -> Iterator[tuple[Run, Database]]:
    """Gives the run with a contender that knows the database's URL."""
    assert isinstance(run.contender, LeaseholdLedger | CeleryLedger)
    with Postgres(run.stage.folder) as server:
        database = Database(server)
        database.sql(TABLES)
        database.sql(ACCOUNTS, run.probe.jobs)
        database.sql("ANALYZE accounts")
        if isinstance(run.contender, LeaseholdLedger):
            database.install(PROGRAMS / "bench-leasehold")
        yield replace(run, contender=replace(run.contender, url=database.url)), database


def check_balances(run: Run, database: Database) -> None:
    jobs = run.probe.jobs
    paid = "SELECT count(*) FILTER (WHERE balance < 0), min(balance), sum(balance) FROM accounts"
    due = (1, -jobs, 0) if run.load.hot_every else (jobs, -1, 0)
    if (totals := database.sql(paid)[0]) != due:
        raise RunError(f"the payers, the lowest balance and the sum are {totals}, and not {due}")


def drain(run: Run) -> measures.Figures:
    """As `measures.drain`, and then every balance is checked."""
    with with_database(run) as (ready, database):
        figures = measures.drain(ready)
        check_balances(ready, database)
    return figures
