"""Runs three replicas under load and seeded faults, then checks that every promise was kept."""

import argparse
import json
import random
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from chaos import checker
from chaos.commits import Commits
from chaos.sabotage import SABOTAGES, sabotaged
from chaos.setups import SETUPS
from chaos.trial import Trial
from chaos.workspace import workspace
from rig import BINARY

SHOWN_VIOLATIONS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--minutes", type=float, default=2, help="of faults, in all; default: 2")
    parser.add_argument("--setup", choices=SETUPS, action="append", help="default: each in turn")
    parser.add_argument(
        "--sabotage", choices=SABOTAGES, help="remove this check from the daemon; the run must fail"
    )
    return parser.parse_args()


def copy_binary(folder: Path, sabotage: str | None) -> Path:
    """A copy, so that a build during the run changes nothing."""
    binary, original = folder / "leasehold", BINARY.read_bytes()
    binary.write_bytes(sabotaged(original, sabotage) if sabotage else original)
    binary.chmod(0o755)
    return binary


def figures(trial: Trial) -> Counter[str]:
    history, commits = trial.history, Commits(trial.history)
    logs = "".join(daemon.output() for replica in trial.replicas for daemon in replica.lives)
    everyone = len(list(checker.overlaps(commits.binding + commits.rolled_back)))
    # While a server is down nothing runs, and another fault tests little.
    busy = {int(run.began) + ahead for run in history.runs.values() for ahead in (0, 1)}
    return Counter(
        {
            "faults": len(trial.injected),
            "faults while jobs flowed": sum(int(began) in busy for _, began in trial.injected),
            "jobs confirmed": sum(job.confirmed for job in history.jobs),
            "handler runs": len(history.runs),
            "commits": len(commits.binding),
            "dead letters": len({letter.id for letter in history.dead}),
            "leases lost": logs.count("the lease was lost"),
            "commits undone by asynchronous failover": len(commits.rolled_back),
            "overlaps with those": everyone - len(list(checker.overlaps(commits.binding))),
        }
    )


def show(title: str, counts: Counter[str]) -> None:
    print(title, *(f"{count:9,}  {name}" for name, count in counts.items()), sep="\n")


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
                trial = Trial(start(folder / name, stack), folder / name, binary, stack)
                trial.run(arguments.seed, seconds)
            counts = figures(trial)
            show(f"{name}: done", counts)
            totals.update(counts)
            faults.update(fault.kind for fault, _ in trial.injected)

            broken = checker.check(trial.history)
            for rule, violations in broken.items():
                print(f"BROKEN: {rule.replace('_', ' ')} ({len(violations)})")
                print(*(f"  {text}" for text in violations[:SHOWN_VIOLATIONS]), sep="\n")
            if broken:
                (folder / name / "history.json").write_text(json.dumps(asdict(trial.history)))
                sys.exit(f"seed {arguments.seed} failed on the set-up {name}")

    show("faults", Counter(dict(sorted(faults.items()))))
    show("in all", totals)
    print("every promise was kept")


if __name__ == "__main__":
    main()
