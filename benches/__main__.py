"""Measures leasehold beside its peers. docs/performance.md has the method."""

import argparse
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from benches import report
from benches.build import build
from benches.contenders import Apalis, Contender, Leasehold, PythonPeer
from benches.fleet import RunError
from benches.results import Results
from benches.run import new_run
from benches.scenarios import FAIR, SCENARIOS, Scenario
from benches.servers import Servers
from rig.with_servers import private_servers

REPEATS = 3
FAIR_REPEATS = 1
EVERY_SCENARIO = SCENARIOS | FAIR
RUNNING = ("LEASEHOLD_TEST_AMQP_URL", "LEASEHOLD_TEST_REDIS_URL")
PEER_SETTINGS = {
    "replicas": int,
    "threads": int,
    "prefetch": int,
    "lock_poll": float,
    "when_busy": str,
}


def setting(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def peer_setting(text: str) -> tuple[str, Any]:
    key, value = setting(text)
    if key not in PEER_SETTINGS or (key == "when_busy" and value not in ("wait", "requeue")):
        raise ValueError(text)
    return key, PEER_SETTINGS[key](value)


def parse() -> argparse.Namespace:
    contenders = sorted({name for each in EVERY_SCENARIO.values() for name in each.entries})
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    names = [*SCENARIOS, "fair", *FAIR]
    add("--only", **many, choices=names, metavar="SCENARIO", help="of: %(choices)s")
    add("--contender", **many, choices=contenders, metavar="NAME", help="of: %(choices)s")
    add("--repeats", type=int, metavar="N", help=f"default: {REPEATS}, and {FAIR_REPEATS} for fair")
    add("--scale", type=float, default=1, help="multiplies the number of jobs in each run")
    add("--running", action="store_true", help=f"use the local servers at {' and '.join(RUNNING)}")
    add("--no-build", action="store_true", help="use the programs as they were last built")
    add("--quick", action="store_true", help="build leasehold incrementally, for tuning")
    add("--write", action="store_true", help="refresh docs/performance.md and its chart")
    add("--set", **many, type=setting, metavar="KEY=VALUE", help="config, as queue.prefetch=500")
    add("--peer", **many, type=peer_setting, metavar="KEY=VALUE", help=", ".join(PEER_SETTINGS))
    add("--wrap", type=shlex.split, default=[], metavar="COMMAND", help="run leasehold under it")

    options = parser.parse_args()
    if "fair" in options.only:
        options.only += FAIR
    options.fair_repeats = FAIR_REPEATS if options.repeats is None else options.repeats
    options.repeats = REPEATS if options.repeats is None else options.repeats
    chosen = choose(options) if 0 < options.scale < math.inf else {}
    has_enough_repeats = options.repeats >= REPEATS or chosen.keys() <= FAIR.keys()
    changed = options.contender or options.set or options.peer or options.wrap
    changed = changed or options.running or options.quick
    options.standard = not changed and options.scale == 1 and has_enough_repeats
    if options.write and not options.standard:
        parser.error(f"--write takes only --only, --no-build, and --repeats of {REPEATS} or more")
    if options.repeats < 1 or not 0 < options.scale < math.inf:
        parser.error("--repeats and --scale must be above 0")
    if options.running and not all(name in os.environ for name in RUNNING):
        parser.error(f"--running needs {' and '.join(RUNNING)}")
    if not chosen:
        parser.error("none of those scenarios has one of those contenders")
    if options.write and chosen.keys() & FAIR and not report.has_section("fair"):
        parser.error(f"{report.PAGE} needs the lines {' and '.join(report.markers('fair'))}")
    return options


def choose(options: argparse.Namespace) -> dict[str, Scenario]:
    """The scenarios, as the options narrow and change them."""

    def adjust(contender: Contender, jobs: int) -> tuple[Contender, int]:
        if isinstance(contender, Leasehold):
            contender = replace(contender, overrides=dict(options.set), wrapper=tuple(options.wrap))
        elif isinstance(contender, PythonPeer):
            contender = replace(contender, **dict(options.peer))
        return contender, max(round(jobs * options.scale), min(jobs, 20))

    chosen = {}
    for name, scenario in EVERY_SCENARIO.items():
        entries = {
            contender: adjust(*entry)
            for contender, entry in scenario.entries.items()
            if not options.contender or contender in options.contender
        }
        if entries and (not options.only or name in options.only):
            chosen[name] = replace(scenario, entries=entries)
    return chosen


@contextmanager
def connect(running: bool) -> Iterator[Servers]:
    with ExitStack() as stack:
        if running:
            urls = [os.environ[name] for name in RUNNING]
        else:
            say("==> starting RabbitMQ and Redis")
            urls = [server.url for server in stack.enter_context(private_servers())]
        yield stack.enter_context(closing(Servers(*urls)))


def measure(servers: Servers, name: str, scenario: Scenario, repeats: int, into: Results) -> bool:
    """Whether every run gave figures. Contenders take turns, so that drift touches all alike."""
    sound = True
    again = [label for label in scenario.entries if label in scenario.thrice]
    for _ in range(1 if scenario.once else repeats):
        for label in [*scenario.entries, *again, *again]:
            contender, jobs = scenario.entries[label]
            began = time.monotonic()
            try:
                with new_run(servers, contender, scenario.load, jobs) as run:
                    figures = scenario.measure(run)
            except RunError as error:
                say(f"{name:9} {label:24} FAILED: {error}")
                sound = False
                continue
            into.add(name, label, figures)
            brief = "  ".join(f"{key} {report.number(value)}" for key, value in figures.items())
            line = f"{name:9} {label:24} {brief}  [{jobs:,} jobs, {time.monotonic() - began:.1f} s]"
            print(line, file=sys.stdout if name in FAIR else sys.stderr)
    return sound


def say(line: str) -> None:
    print(line, file=sys.stderr)


def main() -> int:
    options = parse()
    scenarios = choose(options)
    if not options.no_build:
        kinds = {type(entry[0]) for each in scenarios.values() for entry in each.entries.values()}
        is_ours = any(issubclass(kind, Leasehold) for kind in kinds)
        build(leasehold=is_ours, apalis=Apalis in kinds, quick=options.quick)
    results = Results()
    with connect(options.running) as servers:
        versions = servers.versions()
        failed = []
        for name, scenario in scenarios.items():
            repeats = options.fair_repeats if name in FAIR else options.repeats
            if not measure(servers, name, scenario, repeats, results):
                failed.append(name)
    print(f"\n{report.for_terminal(results)}")

    if options.standard:
        saved = Results(
            {name: runs for name, runs in results.runs.items() if name not in failed}
        ).save()
    if failed:
        sys.exit(f"error: runs failed in: {' '.join(failed)}")
    if options.write:
        missing = []
        for part, write in [(SCENARIOS, report.write), (FAIR, report.write_fair)]:
            if part.keys() <= saved.runs.keys() and part.keys() & scenarios:
                write(saved, versions)
            elif part.keys() & scenarios:
                missing += [name for name in part if name not in saved.runs]
        if missing:
            sys.exit(f"error: not written; this build also needs --only {' '.join(missing)}")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
