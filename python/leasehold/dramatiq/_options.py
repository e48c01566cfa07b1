"""The handler's command line, which has those options of `dramatiq` that concern one process."""

import argparse
import logging
import sys

import dramatiq
from dramatiq.cli import LOGFORMAT

from leasehold._role import own_role
from leasehold._starter import FORMATS


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m leasehold.dramatiq",
        description="Runs Dramatiq actors as a `process` handler of leasehold.",
    )
    add = parser.add_argument
    add("broker", help="the module that sets the broker, as for `dramatiq`")
    add("modules", nargs="*", help="further modules with actors")
    add(
        "-t",
        "--threads",
        type=_count,
        default=own_role().in_flight,
        help="how many actors run at once (default: the handler's in_flight)",
    )
    add("-P", "--path", nargs="*", default=["."], help="folders to import modules from")
    add(
        "-f",
        "--fork-function",
        action="append",
        dest="forks",
        default=[],
        metavar="MODULE:FUNCTION",
        help="a function to run in a process of its own",
    )
    add("-l", "--loglevel", default="INFO", help="of Python's logging (default: INFO)")
    add("-v", "--verbose", action="count", help="log at the level DEBUG")
    add("--log-file", help="a file for logs and prints, in place of leasehold's log")
    add("--skip-logging", action="store_true", help="do not call logging.basicConfig()")
    add("--version", action="version", version=dramatiq.__version__, help="print Dramatiq's")
    add("--print-config", choices=FORMATS, help="for `leasehold init`")
    add("--python", default="python3", help="the program that the config names")
    options, unknown = parser.parse_known_args(words)
    if unknown:
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)}\n"
            "docs/dramatiq.md says what takes the place of the other options of `dramatiq`."
        )
    return options


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def set_up_process(options: argparse.Namespace) -> None:
    """Sets the import path and the logs as `dramatiq` does, so call it before the app's import."""
    for folder in options.path:
        sys.path.insert(0, folder)
    if options.log_file:
        # The file stays open for as long as the process lives.
        sys.stdout = sys.stderr = open(  # noqa: SIM115
            options.log_file, "a", buffering=1, encoding="utf-8", errors="replace"
        )
    if not options.skip_logging:
        level = "DEBUG" if options.verbose else options.loglevel.upper()
        logging.basicConfig(level=level, format=LOGFORMAT)
    logging.getLogger("pika").setLevel(logging.CRITICAL)
