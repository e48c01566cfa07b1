"""What a ledger's run leaves behind, and the rules that it must keep."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

Transfer = dict[str, Any]


@dataclass
class Books:
    """Times are Unix seconds. Every account starts at 0."""

    # By id, from before each is first sent.
    sent: dict[str, Transfer] = field(default_factory=dict)
    confirmed: set[str] = field(default_factory=set)
    # The orders whose transactions have committed. A transfer that is `by_outbox` needs one.
    orders: set[str] = field(default_factory=set)
    # How many of those orders have published a number, and the numbers as they have arrived.
    last_number: int = 0
    numbers: list[int] = field(default_factory=list)
    balances: dict[str, int] = field(default_factory=dict)
    # Each transfer that committed, and when the run that did so began.
    entries: list[tuple[str, float]] = field(default_factory=list)
    receipts: list[str] = field(default_factory=list)
    # Each dead letter's id, and when it died.
    dead: list[tuple[str, float]] = field(default_factory=list)
    # By the id of a dead letter: the reasons that its letters give.
    reasons: dict[str, set[str]] = field(default_factory=dict)
    # Done rows that would never expire, and daemons that ended badly.
    leftovers: list[str] = field(default_factory=list)


def no_transfer_is_applied_twice(books: Books) -> Iterator[str]:
    counts = Counter(id for id, _ in books.entries)
    return (f"{id} was applied {count} times" for id, count in counts.items() if count > 1)


def every_balance_is_exact(books: Books) -> Iterator[str]:
    due = dict.fromkeys(books.balances, 0)
    for transfer in (books.sent[id] for id, _ in books.entries):
        due[transfer["from"]] -= transfer["amount"]
        due[transfer["to"]] += transfer["amount"]
    for account, balance in books.balances.items():
        if balance != due[account]:
            yield f"{account} has {balance}, and its entries make {due[account]}"


def no_transfer_is_lost(books: Books) -> Iterator[str]:
    due, ended = books.confirmed | books.orders, {id for id, _ in books.entries + books.dead}
    return (f"{id} is neither applied nor dead" for id in sorted(due - ended))


def only_committed_orders_are_sent(books: Books) -> Iterator[str]:
    for id, _ in books.entries + books.dead:
        if books.sent.get(id, {}).get("by_outbox") and id not in books.orders:
            yield f"{id} was sent, and its order was not committed"


def messages_leave_the_outbox_in_order(books: Books) -> Iterator[str]:
    """A message may come again, but its first arrival is in the order of the commits."""
    arrivals = list(dict.fromkeys(books.numbers))
    for due, arrived in zip_longest(range(1, books.last_number + 1), arrivals):
        if due != arrived:
            yield f"the number {arrived} arrived where {due} was due"
            return


def each_entry_has_one_receipt(books: Books) -> Iterator[str]:
    receipts, applied = Counter(books.receipts), {id for id, _ in books.entries}
    for id in sorted(applied | set(receipts)):
        if receipts[id] != (id in applied):
            yield f"{id} has {receipts[id]} receipts, and {int(id in applied)} is due"


def a_dead_transfer_is_not_applied(books: Books) -> Iterator[str]:
    """A second copy of its message may still run it afterwards, as a replay would."""
    began = dict(books.entries)
    for id, died in books.dead:
        if began.get(id, died) < died:
            yield f"{id} went to the dead letters, and an earlier run of it committed"


def only_late_and_uncommitted_transfers_die(books: Books) -> Iterator[str]:
    for id, _ in books.dead:
        transfer, reasons = books.sent.get(id, {}), books.reasons.get(id, set())
        if "stall" not in transfer and reasons != {transfer.get("dies")}:
            yield f"{id} is dead as {sorted(reasons)}"


def nothing_is_left_over(books: Books) -> Iterator[str]:
    return iter(books.leftovers)


RULES = [
    no_transfer_is_applied_twice,
    every_balance_is_exact,
    no_transfer_is_lost,
    only_committed_orders_are_sent,
    messages_leave_the_outbox_in_order,
    each_entry_has_one_receipt,
    a_dead_transfer_is_not_applied,
    only_late_and_uncommitted_transfers_die,
    nothing_is_left_over,
]


def check(books: Books) -> dict[str, list[str]]:
    """The violations of each rule that has any."""
    return {rule.__name__: broken for rule in RULES if (broken := list(rule(books)))}
