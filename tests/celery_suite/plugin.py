"""A pytest plugin for Celery's suite: it records outcomes, and can swap the worker."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from celery.contrib.testing import worker

from celery_suite import logs
from rig.daemon import BINARY, Daemon, environment
from rig.waiting import wait_for

APP = "celery_suite.app"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--worker", choices=WORKERS, required=True)
    parser.addoption("--outcomes", type=Path, required=True)
    parser.addoption("--part", default="1/1")


def pytest_configure(config: pytest.Config) -> None:
    # The worker is then stopped on SIGTERM, as it is on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config.pluginmanager.register(Recorder(config.option.outcomes))
    worker.start_worker = WORKERS[config.option.worker]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    part, parts = map(int, config.option.part.split("/"))
    items[:] = items[len(items) * (part - 1) // parts : len(items) * part // parts]


class Recorder:
    """Adds a line to a file for each test, so that parts can run at the same time."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Each try begins with a setup. After that, only a worse outcome counts: a subtest that
        # failed is followed by a report that its test passed.
        if report.when == "setup" or self.outcomes[report.nodeid] == "passed":
            self.outcomes[report.nodeid] = report.outcome
        if report.when == "teardown":
            with self.file.open("a") as lines:
                lines.write(json.dumps([report.nodeid, self.outcomes[report.nodeid]]) + "\n")


@contextmanager
def leasehold_worker(app: Any, **_: object) -> Iterator[Daemon]:
    """A daemon with the config that `leasehold init --celery` writes, and no change to it."""
    # The embedded worker does this to the tests' process too.
    worker.setup_app_for_worker(app, worker.WORKER_LOGLEVEL, None)
    env = {
        "LEASEHOLD__ADMIN__LISTEN": "127.0.0.1:0",
        "LEASEHOLD__AMQP__URL": os.environ["LEASEHOLD_TEST_AMQP_URL"],
        "LEASEHOLD__REDIS__URL": os.environ["LEASEHOLD_TEST_REDIS_URL"],
    }
    with tempfile.TemporaryDirectory() as folder, logs.receiving(Path(folder)) as log_env:
        env |= log_env
        init = [str(BINARY), "init", "--celery", APP, "--python", sys.executable]
        subprocess.run(init, cwd=folder, env=environment(env), check=True)
        log = Path(os.environ["LEASEHOLD_TEST_LOG"])
        with Daemon(Path(folder, "leasehold.toml"), log, env=env) as daemon:
            daemon.wait_ready()
            yield daemon


@contextmanager
def celery_process(app: Any, **_: object) -> Iterator[object]:
    """`celery worker` as it is deployed, where the suite's own is a thread of the tests."""
    worker.setup_app_for_worker(app, worker.WORKER_LOGLEVEL, None)
    command = [sys.executable, "-m", "celery", "--quiet", "--app", APP, "worker"]
    command += ["--without-mingle", "--without-gossip"]
    with (
        tempfile.TemporaryDirectory() as folder,
        logs.receiving(Path(folder)) as log_env,
        subprocess.Popen(command, env=os.environ | log_env) as process,
    ):
        try:
            wait_for("the worker", app.control.ping)
            yield process
        finally:
            process.terminate()


WORKERS: dict[str, Any] = {"celery": celery_process, "leasehold": leasehold_worker}
