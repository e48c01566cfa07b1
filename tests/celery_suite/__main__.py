"""Runs Celery's suite with each worker, and compares the outcomes. See scripts/celery-suite."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from celery_suite.report import Outcomes, lost, report
from rig.ports import LOOPBACK
from rig.with_servers import private_servers

WORKERS = ["celery", "leasehold"]
# These run only the tests that fail with leasehold, to tell why each does.
CONTROLS = ["celery-without-control", "celery-process"]
FILES = ["t/integration/test_tasks.py", "t/integration/test_canvas.py"]


def run(source: Path, worker: str, arguments: list[str]) -> None:
    with private_servers() as (rabbitmq, redis):
        broker = rabbitmq.url.removesuffix("%2f")
        # Without these, the suite and Celery would use the default ports of this machine.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CELERY_")}
        env = inherited | {
            "TEST_BROKER": broker,
            "TEST_BACKEND": redis.url,
            "CELERY_BROKER_URL": broker,
            # Some tests read the worker's log.
            "WORKER_LOGLEVEL": "INFO",
            "REDIS_HOST": LOOPBACK,
            "REDIS_PORT": str(redis.port),
            "LEASEHOLD_TEST_AMQP_URL": rabbitmq.url,
            "LEASEHOLD_TEST_REDIS_URL": redis.url,
            "LEASEHOLD_TEST_LOG": str(source / f"leasehold-{os.getpid()}.log"),
            "PYTHONPATH": f"{source}{os.pathsep}{os.environ['PYTHONPATH']}",
        }
        options = [f"--worker={worker}", f"--outcomes={source / worker}.jsonl", "--tb=short", "-q"]
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-pcelery.contrib.pytest",
            "-pcelery_suite.plugin",
        ]
        with subprocess.Popen([*pytest, *options, *arguments], cwd=source, env=env) as tests:
            try:
                tests.wait()
            finally:
                # If we are interrupted, it gets to stop its worker.
                tests.terminate()
                tests.wait()
    if tests.returncode not in (0, 1):
        sys.exit(f"pytest could not run the suite with {worker} as the worker")


def outcomes(source: Path, worker: str) -> Outcomes:
    """The latest of each test."""
    file = source / f"{worker}.jsonl"
    return dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/celery-suite")
    parser.add_argument("source", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--worker", choices=WORKERS + CONTROLS, help="run with this worker only")
    options, arguments = parser.parse_known_args()
    source = options.source
    for worker in [options.worker] if options.worker else WORKERS + CONTROLS:
        if not options.worker:
            (source / f"{worker}.jsonl").unlink(missing_ok=True)
        if worker in WORKERS:
            run(source, worker, [*FILES, *arguments])
        elif tests := lost(outcomes(source, "celery"), outcomes(source, "leasehold")):
            run(source, worker, [*tests, "--force-reruns=0", *arguments])
    if options.worker and options.worker != CONTROLS[-1]:
        return 0
    return 0 if report({worker: outcomes(source, worker) for worker in WORKERS + CONTROLS}) else 1


if __name__ == "__main__":
    sys.exit(main())
