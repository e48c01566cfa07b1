"""Runs Celery's suite with leasehold, and then the tests that fail with Celery's worker."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from rig.ports import LOOPBACK
from rig.with_servers import private_servers

# The suite mostly sleeps, so its parts run at once, each with servers of its own.
PARTS = 4
# This is the exit code of pytest for a part in which `-k` has left no test.
NO_TESTS_CHOSEN = 5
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
            "LEASEHOLD_TEST_LOG": str(source / f"leasehold-{redis.port}.log"),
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
    if tests.returncode not in (0, 1, NO_TESTS_CHOSEN):
        sys.exit(f"pytest could not run the suite with {worker} as the worker")


def outcomes(source: Path, worker: str) -> dict[str, str]:
    """The latest of each test."""
    file = source / f"{worker}.jsonl"
    return dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/celery-suite")
    parser.add_argument("source", type=Path, help=argparse.SUPPRESS)
    options, arguments = parser.parse_known_args()
    source = options.source
    for file in source.glob("*.jsonl"):
        file.unlink()

    parts = [[*FILES, f"--part={part}/{PARTS}", *arguments] for part in range(1, PARTS + 1)]
    with ProcessPoolExecutor(PARTS) as processes:
        list(processes.map(partial(run, source, "leasehold"), parts))
    ours = outcomes(source, "leasehold")
    failed = [test for test, outcome in ours.items() if outcome not in ("passed", "skipped")]
    if failed:
        run(source, "celery", failed)
    theirs = outcomes(source, "celery")
    only_ours = [test for test in failed if theirs.get(test) in ("passed", None)]

    counts = list(ours.values()).count
    print(f"\nOf {len(ours)} tests, {counts('passed')} pass and {counts('skipped')} are skipped.")
    print(f"{len(failed) - len(only_ours)} fail with a separate `celery worker` too.")
    print(f"{len(only_ours)} fail with leasehold alone.", *only_ours, sep="\n  ")
    return 1 if only_ours else 0


if __name__ == "__main__":
    sys.exit(main())
