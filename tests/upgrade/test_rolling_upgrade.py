"""Replacing the last release's replicas under load loses and doubles nothing.

The jobs and the checker are the chaos run's: plain, optimistic and grouped transfers, readers,
follow-ups, retries, dead letters, fan-ins, debounced jobs and a schedule.
"""

import re
from collections import Counter
from pathlib import Path

import pytest

from chaos import checker
from chaos.commits import Commits
from chaos.replica import Replica
from chaos.setups import Setup
from chaos.trial import Trial
from chaos.workload import GROUPED
from rig import BINARY, Rig, wait_for

# More than the hot keys can take, so that every replica holds jobs at the moment of the migration.
JOBS_PER_SECOND = 150
PATIENCE = 120
# The release's receipts expire within a minute. Its scripts for debounce and fan-in do not look at
# the format, so an old replica can set a TTL just after the migration has passed that key.
LAST_WRITES = re.compile(r":receipt:|:(debounced?|children|parent):\S+, with a TTL")


def wait_for_work(replica: Replica, outcome: str, count: int) -> None:
    what = f"{replica.name} to settle {count} jobs as {outcome}"
    wait_for(what, lambda: replica.daemon.settled(outcome) >= count, PATIENCE, every=0.2)


@pytest.mark.parametrize("is_ordered", [False, True], ids=["unordered", "ordered"])
def test_a_rolling_upgrade_under_load_keeps_every_promise(
    rig: Rig, release: Path, is_ordered, redis_kind
):
    # The chaos run's queues have fixed names, so it needs a broker of its own.
    broker, store = rig.private_rabbitmq(), rig.private_redis()
    setup = Setup([broker.url], {"url": store.url}, store.client, faults={})
    trial = Trial(setup, rig.folder, release, rig.cleanup, is_ordered=is_ordered)
    first, drained, left_alone = trial.replicas

    with trial.under_load(seed=1, jobs_per_second=JOBS_PER_SECOND):
        for replica in trial.replicas:
            wait_for_work(replica, "done", 100)
        old = {replica.daemon.process.pid for replica in trial.replicas}
        for replica in trial.replicas:
            replica.binary = BINARY

        first.stop()
        first.start()
        wait_for("the migration", lambda: rig.redis.hget("{chaos}:meta", "format") != "1")
        # It may have noticed the new format first, so it can exit with either code.
        drained.daemon.stop()
        drained.start()
        assert left_alone.daemon.wait_exit() != 0
        assert "format" in left_alone.daemon.output().splitlines()[-1]
        left_alone.start()
        for replica in trial.replicas:
            wait_for_work(replica, "done", 100)

    history = trial.history
    history.leftovers = [text for text in history.leftovers if not LAST_WRITES.search(text)]
    # The release did not promise the order of events, so only this build's are held to it.
    history.daemons_with_unordered_events = old
    assert checker.check(history) == {}
    committed = Counter((run.daemon in old, run.job) for run in Commits(history).binding)
    for kind in ("transfer", GROUPED, "audit", "receipt"):
        assert committed[True, kind] and committed[False, kind]
    retried = {run.id for run in history.runs.values() if run.outcome == "retry"}
    assert retried and history.dead and trial.composed.imports
