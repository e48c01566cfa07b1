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
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=2, help="of faults; default: 2")
    length.add_argument("--faults", type=int, help="plan at least this many")
    parser.add_argument(
        "--sabotage",
        action="store_true",
        help="check claims only against what has committed; the run must fail",
    )
    return parser.parse_args()


def figures(trial: Trial, faults: Counter[str]) -> Counter[str]:
    books, refusals = trial.books, Counter((trial.notes / "refusals").read_text().split())
    logs = "".join(daemon.output() for replica in trial.replicas for daemon in replica.lives)
    by_outbox = {id for id, transfer in books.sent.items() if transfer.get("by_outbox")}
    return Counter(
        {
            "faults": faults.total(),
            "freezes that found no run, and are not counted": trial.freezes.missed.total(),
            "transfers confirmed": len(books.confirmed),
            "orders committed with their transfers in the outbox": len(books.orders),
            "orders not committed": len(by_outbox - books.orders),
            "numbers that left the outbox again": len(books.numbers) - len(set(books.numbers)),
            "applied": len(books.entries),
            "applied in batches": sum(id.startswith("batched") for id, _ in books.entries),
            "receipts": len(books.receipts),
            "dead letters": len({id for id, _ in books.dead}),
            "commits refused, as the job had committed": refusals["LH001"],
            "commits refused, as the claim was void": refusals["LH002"],
            "jobs done though their handler ended badly": logs.count("did not end well"),
        }
    )


def main() -> None:
    arguments = parse_arguments()
    with workspace("ledger") as folder:
        with ExitStack() as stack:
            binary = copy_binary(folder, None)
            trial = Trial(folder, binary, stack, arguments.seed, sabotage=arguments.sabotage)
            seconds = 60 * arguments.minutes
            if arguments.faults:
                seconds = trial.tracks.seconds_for(arguments.faults)
            print(f"ledger: seed {arguments.seed}, {seconds:.0f} s of faults")
            trial.run(seconds)
        faults = Counter(sorted(fault.kind for fault, _ in trial.tracks.injected))
        faults -= trial.freezes.missed
        show("faults", faults)
        show("in all", figures(trial, faults))
        if broken := checker.check(trial.books):
            show_broken(broken)
            sys.exit(f"seed {arguments.seed} failed")
    print("every balance is exact, and every committed order was applied once, and no other")


if __name__ == "__main__":
    main()
