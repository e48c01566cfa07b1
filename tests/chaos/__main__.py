"""Runs three replicas under load and seeded faults, then checks that every promise was kept."""

import argparse
import json
import random
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict

from chaos import checker
from chaos.commits import Commits
from chaos.report import show, show_broken
from chaos.sabotage import SABOTAGES, copy_binary
from chaos.setups import SETUPS
from chaos.trial import Trial
from chaos.workload import GROUPED
from chaos.workspace import workspace


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--minutes", type=float, default=2, help="of faults, in all; default: 2")
    parser.add_argument("--setup", choices=SETUPS, action="append", help="default: each in turn")
    parser.add_argument("--ordered", action="store_true", help="order the queue, and check that")
    parser.add_argument(
        "--sabotage", choices=SABOTAGES, help="remove this check from the daemon; the run must fail"
    )
    return parser.parse_args()


def figures(trial: Trial) -> Counter[str]:
    history, commits = trial.history, Commits(trial.history)
    logs = "".join(daemon.output() for replica in trial.replicas for daemon in replica.lives)
    everyone = len(list(checker.overlaps(commits.binding + commits.rolled_back)))
    # While a server is down nothing runs, and another fault tests little.
    busy = {int(run.began) + ahead for run in history.runs.values() for ahead in (0, 1)}
    kept = {run.name for run in commits.binding + commits.rolled_back} | {None}
    voided = sum(
        any(v["run"] not in kept for v in run.saw.values()) for run in history.runs.values()
    )
    return Counter(
        {
            "faults": len(trial.tracks.injected),
            "faults while jobs flowed": sum(int(at) in busy for _, at in trial.tracks.injected),
            "jobs confirmed": sum(job.confirmed for job in history.jobs),
            "handler runs": len(history.runs),
            "commits": len(commits.binding),
            "of grouped jobs": sum(run.job == GROUPED for run in commits.binding),
            "grouped runs on state that was never committed": voided,
            **(trial.composed.figures() if trial.composed else {}),
            "dead letters": len({letter.id for letter in history.dead}),
            "leases lost": logs.count("the lease was lost"),
            "terms of a sequencer": logs.count("this replica is the sequencer"),
            "commits undone by asynchronous failover": len(commits.rolled_back),
            "overlaps with those": everyone - len(list(checker.overlaps(commits.binding))),
        }
    )


def main() -> None:
    arguments = parse_arguments()
    chosen = {name: SETUPS[name] for name in arguments.setup or SETUPS}
    seconds_per_share = 60 * arguments.minutes / sum(share for _, share in chosen.values())
    faults: Counter[str] = Counter()
    totals: Counter[str] = Counter()

    with workspace("chaos") as folder:
        binary = copy_binary(folder, arguments.sabotage)
        for name, (start, share) in chosen.items():
            seconds = share * seconds_per_share
            print(f"{name}: seed {arguments.seed}, {seconds:.0f} s of faults")
            with ExitStack() as stack:
                setup = start(folder / name, stack)
                trial = Trial(setup, folder / name, binary, stack, is_ordered=arguments.ordered)
                trial.run(arguments.seed, seconds)
            counts = figures(trial)
            show(f"{name}: done", counts)
            totals.update(counts)
            faults.update(fault.kind for fault, _ in trial.tracks.injected)

            broken = checker.check(trial.history)
            if broken:
                show_broken(broken)
                (folder / name / "history.json").write_text(json.dumps(asdict(trial.history)))
                sys.exit(f"seed {arguments.seed} failed on the set-up {name}")

    show("faults", Counter(dict(sorted(faults.items()))))
    show("in all", totals)
    print("every promise was kept")


if __name__ == "__main__":
    main()
