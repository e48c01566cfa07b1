"""Runs a ledger in PostgreSQL under seeded faults, then checks every balance and receipt."""

import argparse
import random
import sys
from collections import Counter
from contextlib import ExitStack

from chaos.ledger import checker
from chaos.ledger.trial import Trial
from chaos.report import show, show_broken
from chaos.sabotage import copy_binary
from chaos.workspace import workspace


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos ledger", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--minutes", type=float, default=2, help="of faults; default: 2")
    parser.add_argument(
        "--sabotage",
        action="store_true",
        help="check claims only against what has committed; the run must fail",
    )
    return parser.parse_args()


def figures(trial: Trial, faults: Counter[str]) -> Counter[str]:
    books, refusals = trial.books, Counter((trial.notes / "refusals").read_text().split())
    logs = "".join(daemon.output() for replica in trial.replicas for daemon in replica.lives)
    return Counter(
        {
            "faults": faults.total(),
            "freezes that found no run, and are not counted": trial.freezes.missed.total(),
            "transfers confirmed": len(books.confirmed),
            "applied": len(books.entries),
            "receipts": len(books.receipts),
            "dead letters": len({id for id, _ in books.dead}),
            "commits refused, as the job had committed": refusals["LH001"],
            "commits refused, as the claim was void": refusals["LH002"],
            "jobs done though their handler ended badly": logs.count("did not end well"),
        }
    )


def main() -> None:
    arguments = parse_arguments()
    print(f"ledger: seed {arguments.seed}, {60 * arguments.minutes:.0f} s of faults")
    with workspace("ledger") as folder:
        with ExitStack() as stack:
            binary = copy_binary(folder, None)
            trial = Trial(folder, binary, stack, arguments.seed, sabotage=arguments.sabotage)
            trial.run(60 * arguments.minutes)
        faults = Counter(sorted(fault.kind for fault, _ in trial.tracks.injected))
        faults -= trial.freezes.missed
        show("faults", faults)
        show("in all", figures(trial, faults))
        if broken := checker.check(trial.books):
            show_broken(broken)
            sys.exit(f"seed {arguments.seed} failed")
    print("every balance is exact, and every receipt was sent")


if __name__ == "__main__":
    main()
