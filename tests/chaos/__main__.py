"""Runs three replicas under load and seeded faults, then checks that every promise was kept."""

import argparse
import json
import math
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from chaos import checker
from chaos.commits import Commits
from chaos.history import History, Run
from chaos.overflow import has_set_aside
from chaos.report import show, show_broken
from chaos.sabotage import SABOTAGES, copy_binary
from chaos.setups import LOSE_ORDER, SETUPS
from chaos.trial import Trial
from chaos.workload import FORGOTTEN, GROUPED, WITHOUT_ID
from chaos.workspace import workspace
from rig import Redis
from rig.servers import REDIS_PROGRAMS


def is_follower(run: Run, history: History) -> bool:
    """Whether the run got its fence, which is a time, before a run whose state it saw had ended."""
    granted = run.fence / 1e6 - (time.time() - time.monotonic())
    writers = (history.runs.get(value["run"] or "") for value in run.saw.values())
    return run.job == GROUPED and any(each and granted < each.ended for each in writers)


@dataclass(frozen=True)
class Verdict:
    """How one set-up fared."""

    setup: str
    faults: Counter[str]
    figures: Counter[str]
    broken: dict[str, list[str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=2, help="of faults, in all; default: 2")
    length.add_argument("--faults", type=int, help="inject at least this many, in all")
    parser.add_argument("--setup", choices=SETUPS, action="append", help="default: each in turn")
    parser.add_argument("--parallel", type=int, default=1, help="set-ups at a time; default: 1")
    parser.add_argument("--ordered", action="store_true", help="order the queue, and check that")
    parser.add_argument("--valkey", action="store_true", help="run Valkey in place of Redis")
    parser.add_argument(
        "--sabotage", choices=SABOTAGES, help="remove this check from the daemon; the run must fail"
    )
    arguments = parser.parse_args()
    if arguments.parallel < 1:
        parser.error("--parallel must be 1 or more")
    usual = [name for name in SETUPS if not (arguments.ordered and name in LOSE_ORDER)]
    arguments.setup = list(dict.fromkeys(arguments.setup or usual))
    return arguments


def figures(trial: Trial) -> Counter[str]:
    history, commits = trial.history, Commits(trial.history)
    logs = "".join(daemon.output() for replica in trial.replicas for daemon in replica.lives)
    # While a server is down nothing runs, and another fault tests little.
    busy = {int(run.began) + ahead for run in history.runs.values() for ahead in (0, 1)}
    kept = {run.name for run in commits.binding} | {None}
    voided = sum(
        any(v["run"] not in kept for v in run.saw.values()) for run in history.runs.values()
    )
    jobs = Counter(run.job for run in commits.binding)
    return Counter(
        {
            "faults": len(trial.tracks.injected),
            "faults while jobs flowed": sum(int(at) in busy for _, at in trial.tracks.injected),
            "jobs confirmed": sum(job.confirmed for job in history.jobs),
            "handler runs": len(history.runs),
            "commits": len(commits.binding),
            "of grouped jobs": jobs[GROUPED],
            "of those, behind another in their group": sum(
                is_follower(run, history) for run in commits.binding
            ),
            "of jobs that are not remembered": jobs[FORGOTTEN],
            "of messages with no id": jobs[WITHOUT_ID],
            "runs on state that never became final, to no effect": voided,
            **trial.overflow.figures(),
            **trial.composed.figures(),
            "events published": len(set(history.events)),
            "dead letters": len({letter.id for letter in history.dead}),
            "of those, maybe_done": len(
                {it.id for it in history.dead if it.reason == "maybe_done"}
            ),
            "equal messages taken for a redelivery": len(
                checker.taken_for_redeliveries(history, commits)
            ),
            "leases lost": logs.count("the lease was lost"),
            "terms of a sequencer": logs.count("this replica is the sequencer"),
            "receipts left by deliveries that ended badly": trial.receipts_left,
            "stops for a loss of data": sum(loss.is_reported for loss in history.losses),
        }
    )


def run_setup(arguments: argparse.Namespace, folder: Path, binary: Path, name: str) -> Verdict:
    Redis.default_program = REDIS_PROGRAMS["valkey" if arguments.valkey else "redis"]
    start, share = SETUPS[name]
    part = share / sum(SETUPS[chosen][1] for chosen in arguments.setup)
    with ExitStack() as stack:
        setup = start(folder / name, stack)
        trial = Trial(
            setup, folder / name, binary, stack, is_ordered=arguments.ordered, is_fair=True
        )
        seconds = 60 * arguments.minutes * part
        if arguments.faults:
            seconds = trial.tracks.seconds_for(math.ceil(arguments.faults * part))
        print(f"{name}: seed {arguments.seed}, {seconds:.0f} s of faults")
        trial.run(arguments.seed, seconds)
    if broken := checker.check(trial.history):
        (folder / name / "history.json").write_text(json.dumps(asdict(trial.history), default=list))
    faults = Counter(fault.kind for fault, _ in trial.tracks.injected)
    return Verdict(name, faults, figures(trial), broken)


def leave_interrupts_to_the_parent() -> None:
    """The pool passes Ctrl-C on as SIGTERM, and a second signal would cut the clean-up short."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def main() -> None:
    arguments, began = parse_arguments(), time.monotonic()
    faults: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    failed = []

    with workspace("chaos") as folder:
        run = partial(run_setup, arguments, folder, copy_binary(folder, arguments.sabotage))
        forks = multiprocessing.get_context("fork")
        with forks.Pool(arguments.parallel, leave_interrupts_to_the_parent) as pool:
            for verdict in pool.imap_unordered(run, arguments.setup):
                show(f"{verdict.setup}: done", verdict.figures)
                show_broken(verdict.broken)
                totals.update(verdict.figures)
                faults.update(verdict.faults)
                if verdict.broken:
                    failed.append(verdict.setup)
            pool.close()
            pool.join()

        show("faults", Counter(dict(sorted(faults.items()))))
        show(f"in all, after {time.monotonic() - began:.0f} s", totals)
        if failed:
            sys.exit(f"seed {arguments.seed} failed on: {', '.join(failed)}")
        if not has_set_aside(totals):
            sys.exit(f"seed {arguments.seed} failed: no job was set aside")
    print("every promise was kept")


if __name__ == "__main__":
    main()
