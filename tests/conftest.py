"""The fixtures that all tests share, and what the report of a failed test says of its daemons."""

import os
import signal
from collections.abc import Generator, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import pytest
from pika.exceptions import AMQPError

from rig import BINARY, Daemon, Redis, Rig
from rig.amqp import DELAY_LEVELS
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


def rigs_of(item: pytest.Item) -> list[Rig]:
    """The test's own rig, and any that one of its fixtures holds."""
    fixtures = getattr(item, "funcargs", {}).values()
    rigs = {id(rig): rig for it in fixtures if isinstance(rig := getattr(it, "rig", it), Rig)}
    return list(rigs.values())


def queue_depths(rig: Rig) -> str:
    """The queues that have ready messages, which says where a job is that no daemon holds."""
    stems = rig.queue, f"{rig.queue}.ordered"
    ends = "", ".dead", ".waiting", ".parked", *(f".delay.{level}" for level in DELAY_LEVELS)
    depths = {stem + end: rig.amqp.depth(stem + end) for stem in stems for end in ends}
    return "\n".join(f"{name}: {depth}" for name, depth in depths.items() if depth)


def save_metrics(daemon: Daemon) -> str:
    """Keeps beside the log the samples that are not zero, which say where a stuck job is."""
    lines = daemon.get("/metrics")[1].splitlines()
    samples = (line for line in lines if line.startswith("leasehold_") and "_seconds" not in line)
    text = "\n".join(line for line in samples if not line.endswith(" 0"))
    daemon.log_file.with_suffix(".metrics").write_text(text)
    return text


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # By the teardown the logs may be gone.
    if report.failed and report.when != "teardown":
        for rig in rigs_of(item):
            # The test may have stopped the broker.
            with suppress(OSError, AMQPError):
                report.sections.append(("ready messages", queue_depths(rig)))
        for daemon in (daemon for rig in rigs_of(item) for daemon in rig.daemons):
            tail = daemon.output().splitlines()[-LOG_LINES_SHOWN:]
            report.sections.append((str(daemon.log_file), "\n".join(line[:500] for line in tail)))
            if daemon.is_running():
                with suppress(OSError, HTTPException):
                    report.sections.append(("its metrics", save_metrics(daemon)))
    return report
