"""The fixtures that all tests share, and the daemons' logs in the report of a test that fails."""

import os
import signal
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from rig import BINARY, Redis, Rig
from rig.postgres import Database, Postgres
from rig.servers import REDIS_PROGRAMS

LOG_LINES_SHOWN = 40


def shared_server(variable: str) -> str:
    if variable not in os.environ:
        pytest.fail(f"{variable} is not set: scripts/test starts the servers", pytrace=False)
    return os.environ[variable]


@pytest.fixture
def rig(tmp_path: Path) -> Iterator[Rig]:
    urls = shared_server("LEASEHOLD_TEST_AMQP_URL"), shared_server("LEASEHOLD_TEST_REDIS_URL")
    with Rig(tmp_path, *urls) as rig:
        yield rig


@pytest.fixture(params=list(REDIS_PROGRAMS))
def redis_kind(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs a test twice: the servers that it makes from here on are Redis, and then Valkey.

    The shared server is always Redis, so the test must start one of its own.
    """
    monkeypatch.setattr(Redis, "default_program", REDIS_PROGRAMS[request.param])
    return str(request.param)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Postgres]:
    """One for each of pytest's workers, so that a test may restart it."""
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def database(postgres: Postgres) -> Database:
    """A new database, with the schema."""
    database = Database(postgres)
    database.install(BINARY)
    return database


def pytest_configure() -> None:
    # Fixtures then stop their daemons and servers on SIGTERM, as they do on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # By the teardown the logs may be gone.
    has_logs = report.failed and report.when != "teardown"
    if has_logs and (rig := getattr(item, "funcargs", {}).get("rig")):
        for daemon in rig.daemons:
            tail = daemon.output().splitlines()[-LOG_LINES_SHOWN:]
            report.sections.append((str(daemon.log_file), "\n".join(line[:500] for line in tail)))
    return report
