"""Runs the same probes under `dramatiq` and under leasehold, and compares what a user sees.

When a test here fails, mend python/leasehold/dramatiq. If the difference must stay, give it a row
in docs/dramatiq.md and an entry in dramatiq_differences.py.
"""

import dramatiq_lists as lists
import pytest
from dramatiq_bare_run import bare_run
from dramatiq_differences import DIFFERENCES
from dramatiq_full_run import full_run
from dramatiq_probes import probes
from dramatiq_workers import Dramatiq, Leasehold

from rig import ROOT

# The probes that are not one message, and a sign in what Dramatiq shows that each has worked.
SIGNS = {
    **{f"hook {hook}": "'called'" for hook in lists.HOOKS},
    **dict.fromkeys(["--path", "--log-file", "--verbose", "message option throws"], "True"),
    "order of hooks": "follows before_worker_shutdown",
    "actor runs at shutdown": "finishes",
    "message option broker_priority": "['high', 'low']",
    "value, pickled": "datetime.date",
    "forks": "['of_middleware']",
    "--fork-function": "['of_the_command']",
    "--threads": "1",
    "--skip-logging": "0",
    "output": "logs at INFO",
    "logs": "undefined actor",
    "Prometheus": "dramatiq_message_retries_total plain",
    "Sentry's events": "plain ValueError dramatiq",
    "Sentry's spans": "coroutine",
}


@pytest.fixture(scope="module")
def theirs(new_project):
    return full_run(Dramatiq(new_project())) | bare_run(Dramatiq(new_project()))


@pytest.fixture(scope="module")
def ours(new_project):
    return full_run(Leasehold(new_project())) | bare_run(Leasehold(new_project()))


def test_all_else_is_the_same(theirs, ours):
    def unexplained(seen):
        return {probe: value for probe, value in seen.items() if probe not in DIFFERENCES}

    assert unexplained(ours) == unexplained(theirs)


@pytest.mark.parametrize("probe", DIFFERENCES)
def test_a_known_difference_is_still_one(theirs, ours, probe):
    value = DIFFERENCES[probe].value
    assert ours[probe] == (theirs[probe] | value if isinstance(value, dict) else value)
    assert ours[probe] != theirs[probe]


def test_the_manual_has_a_row_with_a_reason_for_each_difference_and_no_other():
    section = (ROOT / "docs/dramatiq.md").read_text().split("\n## What differs\n")[1]
    lines = [line for line in section.split("\n## ")[0].splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]

    assert {row[0] for row in rows} == {difference.row for difference in DIFFERENCES.values()}
    assert [row for row in rows if len(row) != 4 or not all(row)] == []


def test_each_probe_does_what_it_is_for(theirs):
    signs = SIGNS | {name: probe.sign for name, probe in probes("", "", "").items()}
    assert {name: theirs[name] for name in signs if signs[name] not in repr(theirs[name])} == {}


def test_each_entry_of_dramatiqs_lists_has_a_probe(theirs):
    """Hooks, errors and fields are not named here, as their probes are made from the lists."""
    wanted = {
        *(f"actor option {option}" for option in lists.ACTOR_OPTIONS),
        *(f"message option {option}" for option in lists.MESSAGE_OPTIONS),
        *(flag for flag in lists.FLAGS if f"has {flag}" not in DIFFERENCES),
    }
    assert wanted - theirs.keys() == set()
    assert set(lists.MIDDLEWARE) - set(theirs["middleware"]) == set()
