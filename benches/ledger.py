"""Transfers between rows of a PostgreSQL that each run starts for itself, with its own defaults."""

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


def drain(run: Run) -> measures.Figures:
    """As `measures.drain`, and then every balance is checked."""
    assert isinstance(run.contender, LeaseholdLedger | CeleryLedger)
    with Postgres(run.stage.folder) as server:
        database = Database(server)
        database.sql(TABLES)
        database.sql(ACCOUNTS, run.probe.jobs)
        database.sql("ANALYZE accounts")
        if isinstance(run.contender, LeaseholdLedger):
            database.install(PROGRAMS / "bench-leasehold")
        figures = measures.drain(replace(run, contender=replace(run.contender, url=database.url)))
        moved = "SELECT count(*) FILTER (WHERE balance = -1), sum(balance) FROM accounts"
        if (totals := database.sql(moved)[0]) != (run.probe.jobs, 0):
            raise RunError(f"the accounts that paid once, and the sum of all, are {totals}")
    return figures
