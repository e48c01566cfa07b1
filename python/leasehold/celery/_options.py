"""The options of `celery worker` that `leasehold init` and the handler's command take."""

import argparse
from typing import Any

from leasehold._starter import FORMATS

GREEN_POOLS = ("gevent", "eventlet")
# Each of these runs many tasks in one process.
SHARED_POOLS = ("threads", *GREEN_POOLS)
POOLS = ("prefork", "processes", "solo", *SHARED_POOLS)

# These stay in the handler's command. Each has the name under which Celery's `Worker` takes it.
_OF_COMMAND: dict[str, tuple[list[str], dict[str, Any]]] = {
    "pool": (["--pool", "-P"], {"choices": POOLS}),
    "hostname": (["--hostname", "-n"], {}),
    "loglevel": (["--loglevel", "-l"], {"type": str.upper}),
    "queues": (["--queues", "-Q"], {}),
    "exclude_queues": (["--exclude-queues", "-X"], {}),
    "include": (["--include", "-I"], {}),
    "time_limit": (["--time-limit"], {"type": float}),
    "soft_time_limit": (["--soft-time-limit"], {"type": float}),
    "heartbeat_interval": (["--heartbeat-interval"], {"type": float}),
    "statedb": (["--statedb", "-S"], {}),
    "task_events": (["--task-events", "--events", "-E"], {"action": "store_true"}),
    "without_gossip": (["--without-gossip"], {"action": "store_true"}),
    "without_mingle": (["--without-mingle"], {"action": "store_true"}),
    "without_heartbeat": (["--without-heartbeat"], {"action": "store_true"}),
}
# `init` turns these into keys of the config.
_OF_CONFIG = [
    ["--concurrency", "-c"],
    ["--max-tasks-per-child"],
    ["--max-memory-per-child"],
    ["--prefetch-multiplier"],
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m leasehold.celery",
        description="Runs a Celery app's tasks as a `process` handler of leasehold.",
        epilog="The other options are those of `celery worker`.",
    )
    parser.add_argument("app", help="the app, as for `celery --app`")
    parser.add_argument("--print-config", choices=FORMATS, help="for `leasehold init`")
    parser.add_argument("--python", default="python3", help="the program that the config names")
    for name, (flags, how) in _OF_COMMAND.items():
        parser.add_argument(*flags, dest=name, default=None, **how)
    of_config = [parser.add_argument(*flags, type=int, metavar="N") for flags in _OF_CONFIG]
    options = parser.parse_args()
    for option in of_config:
        if getattr(options, option.dest) is not None and not options.print_config:
            parser.error(
                f"{option.option_strings[0]} is for `leasehold init`; in a config, set the "
                "handler's processes, in_flight, max_jobs or max_memory, or the queue's prefetch"
            )
    return options


def worker_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for Celery's `Worker`."""
    return {name: value for name in _OF_COMMAND if (value := getattr(options, name)) is not None}


def as_words(arguments: dict[str, Any]) -> list[str]:
    """The part of a command that gives these `worker_arguments`."""
    words = []
    for name, value in arguments.items():
        flag = _OF_COMMAND[name][0][0]
        words += [flag] if value is True else [flag, str(value)]
    return words
