"""Each rule of the ledger's checker fails on books that break it, and no other does."""

from dataclasses import replace

import pytest

from chaos.ledger.checker import Books, check
from chaos.ledger.sabotage import sabotaged
from rig import ROOT

PAID = {"from": "a", "to": "b", "amount": 5}
SOUND = Books(
    sent={"paid": PAID, "late": PAID | {"stall": 2}},
    confirmed={"paid", "late"},
    balances={"a": -5, "b": 5},
    entries=[("paid", 10)],
    receipts=["paid"],
    dead=[("late", 20)],
)
TWICE = {"balances": {"a": -10, "b": 10}}
BOTH = TWICE | {"receipts": ["paid", "late"]}
UNCOMMITTED = {"sent": {"paid": PAID, "late": PAID | {"dies": "uncommitted"}}}
BY_OUTBOX = {"sent": SOUND.sent | {"paid": PAID | {"by_outbox": True}}}
ONLY_DIE = "only_late_and_uncommitted_transfers_die"


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({}, None),
        (BOTH | {"entries": [("paid", 10), ("late", 21)]}, None),
        (BOTH | {"entries": [("paid", 10), ("late", 19)]}, "a_dead_transfer_is_not_applied"),
        (TWICE | {"entries": [("paid", 10), ("paid", 11)]}, "no_transfer_is_applied_twice"),
        (TWICE, "every_balance_is_exact"),
        ({"dead": []}, "no_transfer_is_lost"),
        ({"orders": {"unsent"}}, "no_transfer_is_lost"),
        (BY_OUTBOX | {"orders": {"paid"}}, None),
        (BY_OUTBOX, "only_committed_orders_are_sent"),
        ({"last_number": 3, "numbers": [1, 2, 1, 3]}, None),
        ({"last_number": 3, "numbers": [1, 3, 2]}, "messages_leave_the_outbox_in_order"),
        ({"last_number": 3, "numbers": [1, 2]}, "messages_leave_the_outbox_in_order"),
        ({"last_number": 1, "numbers": [1, 2]}, "messages_leave_the_outbox_in_order"),
        ({"receipts": []}, "each_entry_has_one_receipt"),
        ({"receipts": ["paid", "paid"]}, "each_entry_has_one_receipt"),
        ({"receipts": ["paid", "late"]}, "each_entry_has_one_receipt"),
        ({"dead": [("late", 20), ("paid", 5)]}, ONLY_DIE),
        (UNCOMMITTED | {"reasons": {"late": {"uncommitted"}}}, None),
        (UNCOMMITTED | {"reasons": {"late": {"exhausted"}}}, ONLY_DIE),
        ({"leftovers": ["a row"]}, "nothing_is_left_over"),
    ],
)
def test_the_checker_names_the_rule_that_is_broken(changes, rule):
    assert list(check(replace(SOUND, **changes))) == ([rule] if rule else [])


def test_the_sabotage_still_fits_the_schema():
    with pytest.raises(LookupError):
        sabotaged(sabotaged((ROOT / "src/database/commit.sql").read_text()))
