"""Compares the outcomes of the runs."""

from collections import defaultdict

Outcomes = dict[str, str]

TARGET = 0.95
REMOTE_CONTROL = "need remote control"
SAME_PROCESS = "need the worker inside the tests' process"
OURS = "fail with leasehold alone"


def lost(celery: Outcomes, leasehold: Outcomes) -> list[str]:
    """The tests that pass with Celery's worker and not with leasehold, or were not run with it."""
    return [test for test in celery if celery[test] == "passed" and leasehold.get(test) != "passed"]


def report(runs: dict[str, Outcomes]) -> bool:
    """Prints the comparison, and gives whether the target is met."""
    celery = runs["celery"]
    by_kind = defaultdict(list)
    for test in lost(celery, runs["leasehold"]):
        if runs["celery-without-control"].get(test) == "failed":
            by_kind[REMOTE_CONTROL].append(test)
        elif runs["celery-process"].get(test) == "failed":
            by_kind[SAME_PROCESS].append(test)
        else:
            by_kind[OURS].append(test)

    for kind in (REMOTE_CONTROL, SAME_PROCESS, OURS):
        print(f"\n{len(by_kind[kind])} {kind}", *by_kind[kind], sep="\n  ")
    passing = sum(outcome == "passed" for outcome in celery.values())
    counted = passing - len(by_kind[REMOTE_CONTROL])
    ours = counted - len(by_kind[SAME_PROCESS]) - len(by_kind[OURS])
    share = ours / max(counted, 1)
    print(f"\nOf {len(celery)} tests, {passing} pass with Celery's worker.")
    print(f"Of the {counted} that need no remote control, {ours} pass with leasehold: {share:.1%}.")
    return share >= TARGET
