"""The bank of examples/bank: its job, transfers to give it, and the balances that must result."""

import random
import sys
import tomllib
from collections.abc import Iterable
from typing import Any

from rig.daemon import ROOT, Config
from rig.rig import Rig

FOLDER = ROOT / "examples" / "bank"
ACCOUNTS = [f"a{number:02}" for number in range(20)]

Transfer = dict[str, Any]


def job(queue: str, config_file: str = "leasehold.toml") -> Config:
    """The example's `transfer` job, moved to `queue` and able to run from any folder."""
    transfer: Config = tomllib.loads((FOLDER / config_file).read_text())["jobs"]["transfer"]
    if handler := transfer.get("handler"):
        handler["command"] = [sys.executable, str(FOLDER / "bank.py")]
    return transfer | {"queue": queue}


def transfers(count: int, seed: int = 1) -> list[Transfer]:
    """Random transfers. In every ten, two are opposite and one goes from an account to itself."""
    chance = random.Random(seed)
    pairs: list[tuple[str, str]] = []
    for number in range(count):
        source, target = chance.sample(ACCOUNTS, 2)
        if number % 10 == 1:
            target, source = pairs[-1]
        elif number % 10 == 2:
            target = source
        pairs.append((source, target))
    return [
        {"transfer_id": f"t-{seed}-{n}", "from": a, "to": b, "amount": chance.randint(1, 10_000)}
        for n, (a, b) in enumerate(pairs)
    ]


def balances(made: Iterable[Transfer]) -> dict[str, int]:
    """Every account's balance, by state key, once each transfer is made exactly once."""
    totals = {f"account:{account}": 0 for account in ACCOUNTS}
    for transfer in made:
        totals[f"account:{transfer['from']}"] -= transfer["amount"]
        totals[f"account:{transfer['to']}"] += transfer["amount"]
    return totals


def stored_balances(rig: Rig) -> dict[str, int]:
    return {key: rig.state(key) or 0 for key in balances([])}
