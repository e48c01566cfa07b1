"""The promises, as rules over a history. Each rule yields its violations in words."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise

from chaos.commits import Commits
from chaos.history import History, Run
from chaos.workload import DOOMED_ATTEMPTS, WITHOUT_ID

Rule = Callable[[History, Commits], Iterable[str]]

MAYBE_DONE = "maybe_done"
# A replica that was frozen as it learnt of a loss logs it at most this many seconds after its end.
LATE_REPORT = 6
# Seconds from a job's end or its answer until Redis has noted the ack, on a busy machine. The ack
# waits for the broker to confirm the answer.
TIME_TO_ACK = 0.25


def _show(run: Run) -> str:
    return f"{run.id} (run {run.name})"


def unfinished(history: History, commits: Commits) -> set[str]:
    """The ids of which a confirmed message is neither done nor dead."""
    ends = Counter(run.id for run in commits.binding) + Counter(it.id for it in history.dead)
    return {job.id for job in history.jobs if job.confirmed and ends[job.id] < job.equal_messages}


def taken_for_redeliveries(history: History, commits: Commits) -> set[str]:
    """
    The ids of equal messages of which one may have passed for the other's redelivery. No client can
    rule that out if a replica was struck as it acked the other, and never heard of its arrival.
    """
    return unfinished(history, commits) & {
        run.id
        for run in commits.binding
        for span in history.disturbed.get(run.daemon, [])
        for moment in (run.ended, history.answered.get(run.name, run.ended))
        if run.job == WITHOUT_ID and span.began - TIME_TO_ACK < moment < span.ended
    }


def no_job_is_lost(history: History, commits: Commits) -> Iterator[str]:
    for job_id in sorted(unfinished(history, commits) - taken_for_redeliveries(history, commits)):
        yield f"{job_id} was confirmed, and is neither done nor dead"
    committed = {run.id for run in commits.binding}
    for job in history.jobs:
        if job.follow_up and job.id in committed and job.follow_up not in committed:
            yield f"{job.id} is done, and its follow-up is not"
    published = set(history.events)
    for run in commits.binding:
        if run.has_event and run.name not in published:
            yield f"{_show(run)} is done, and its event was not published"


def only_failing_jobs_die(history: History, commits: Commits) -> Iterator[str]:
    planned = {job.id: job.dies for job in history.jobs}
    without_id = {job.id for job in history.jobs if not job.has_id}
    for letter in history.dead:
        if letter.reason == MAYBE_DONE and letter.id in without_id:
            continue
        if letter.reason != planned.get(letter.id):
            yield f"{letter.id} is dead as {letter.reason!r}"
        elif letter.reason == "exhausted" and letter.attempts != DOOMED_ATTEMPTS:
            yield f"{letter.id} is dead after {letter.attempts} of {DOOMED_ATTEMPTS} attempts"


def no_change_is_applied_twice(history: History, commits: Commits) -> Iterator[str]:
    due = {job.id: job.equal_messages for job in history.jobs}
    for job_id, count in Counter(run.id for run in commits.binding).items():
        if count > due.get(job_id, 1):
            yield f"{job_id} committed {count} times"


def no_change_is_lost(history: History, commits: Commits) -> Iterator[str]:
    for run in commits.lost:
        yield f"{_show(run)} committed, and the final state does not descend from it"


def only_done_runs_change_state(history: History, commits: Commits) -> Iterator[str]:
    for name in commits.unknown:
        yield f"run {name} had an effect, and no handler finished it"
    for run in commits.binding:
        if run.outcome != "done":
            yield f"{_show(run)} replied {run.outcome!r}, and had an effect"
    for state in [history.state, *(run.saw for run in history.runs.values())]:
        for key, value in state.items():
            writer = history.runs.get(value["run"] or "")
            if writer and writer.wrote.get(key) != value:
                yield f"{key} was {value}, which {_show(writer)} did not write"
            elif writer and writer.outcome != "done":
                yield f"{key} was {value}, though {_show(writer)} replied {writer.outcome!r}"


def overlaps(runs: Iterable[Run]) -> Iterator[str]:
    """The handlers that ran together on a key which one of them writes."""
    running: dict[str, list[Run]] = defaultdict(list)
    # An optimistic job holds nothing while it runs.
    for run in sorted((run for run in runs if run.job != "optimistic"), key=lambda run: run.began):
        for key in run.saw:
            running[key] = [other for other in running[key] if other.ended > run.began]
            for other in running[key]:
                if key in run.wrote or key in other.wrote:
                    yield f"{_show(other)} and {_show(run)} ran together on {key}"
            running[key].append(run)


def committed_runs_do_not_overlap(history: History, commits: Commits) -> Iterator[str]:
    yield from overlaps(commits.binding)
    successors: dict[tuple[str, str | None], Run] = {}
    for run in commits.binding:
        for key in run.wrote:
            other = successors.setdefault((key, run.saw[key]["run"]), run)
            if other is not run:
                yield f"{_show(other)} and {_show(run)} both replaced the same value of {key}"


def nobody_sees_half_a_transfer(history: History, commits: Commits) -> Iterator[str]:
    audits = {_show(run): run.saw for run in history.runs.values() if run.job == "audit"}
    for reader, state in (audits | {"the final state": history.state}).items():
        total = sum(value["balance"] for key, value in state.items() if key.startswith("account:"))
        if total != 0:
            yield f"{reader} has balances that sum to {total}"


def tokens_rise(history: History, commits: Commits) -> Iterator[str]:
    runs = sorted(history.runs.values(), key=lambda run: run.began)
    for fence, count in Counter(run.fence for run in runs).items():
        if count > 1:
            yield f"{count} runs had the token {fence}"
    # A grant follows the job's sending, and so every run that began before that: even one that a
    # failover rolled back.
    sent = {job.id: job.sent for job in history.jobs}
    began = [run.began for run in runs]
    highest = [0, *accumulate((run.fence for run in runs), max)]
    for run in runs:
        before = highest[bisect_left(began, sent.get(run.id, 0))]
        earlier = max(before, *(value["fence"] for value in run.saw.values()))
        if run.fence <= earlier:
            yield f"{_show(run)} had the token {run.fence}, after {earlier}"


def commits_follow_the_order_of_sending(history: History, commits: Commits) -> Iterator[str]:
    if not history.is_ordered:
        return
    number = {job.id: number for number, job in enumerate(history.jobs)}
    writers = {key: [r for r in runs if r.id in number] for key, runs in commits.lineage.items()}
    for key, runs in writers.items():
        for earlier, later in pairwise(runs):
            if number[earlier.id] > number[later.id]:
                yield f"{_show(earlier)} committed on {key} before {_show(later)}"
    numbers = {key: sorted(number[run.id] for run in runs) for key, runs in writers.items()}
    for run in (run for run in commits.binding if run.id in number):
        for key in run.saw.keys() - run.wrote.keys():
            sent_before = bisect_left(numbers.get(key, []), number[run.id])
            expected = writers[key][sent_before - 1].name if sent_before else None
            if run.saw[key]["run"] != expected:
                yield f"{_show(run)} read {key} from run {run.saw[key]['run']}, not {expected}"


def events_follow_the_order_of_commits(history: History, commits: Commits) -> Iterator[str]:
    if not history.is_ordered:
        return
    arrival = {name: number for number, name in enumerate(dict.fromkeys(history.events))}
    for key, runs in commits.lineage.items():
        ordered = (run for run in runs if run.daemon not in history.daemons_with_unordered_events)
        for earlier, later in pairwise(run for run in ordered if run.name in arrival):
            if arrival[earlier.name] > arrival[later.name]:
                yield f"the event of {_show(later)} came before that of {_show(earlier)}, on {key}"


def a_loss_stops_the_fleet(history: History, commits: Commits) -> Iterator[str]:
    sent = {job.id: job.sent for job in history.jobs}
    for loss in history.losses:
        name = f"the loss at {loss.began:.1f}"
        if not loss.is_reported:
            yield f"no /readyz told of {name}"
        if loss.has_committed:
            yield f"state changed during {name}"
        written = {
            key
            for key, writers in commits.lineage.items()
            if any(history.answered.get(run.name, math.inf) < loss.began for run in writers)
        }
        for run in history.runs.values():
            if loss.began < sent.get(run.id, 0) and run.began < loss.ended:
                for key in sorted(written & run.saw.keys()):
                    if run.saw[key]["run"] is None:
                        yield f"{_show(run)} was told during {name} that {key} is unset"


def only_a_loss_stops_the_fleet(history: History, commits: Commits) -> Iterator[str]:
    for logged, line in history.loss_reports:
        if not any(loss.began < logged < loss.ended + LATE_REPORT for loss in history.losses):
            yield f"no fault had destroyed data, and yet: {line}"
    for loss in history.losses:
        if not loss.has_resumed:
            yield f"the fleet stayed stopped after the loss at {loss.began:.1f} was made good"


def composed_jobs_keep_their_promises(history: History, commits: Commits) -> list[str]:
    return history.miscomposed


def nothing_is_left_behind(history: History, commits: Commits) -> list[str]:
    return history.leftovers


def daemons_exit_only_as_told(history: History, commits: Commits) -> list[str]:
    return history.bad_exits


RULES: list[Rule] = [
    no_job_is_lost,
    only_failing_jobs_die,
    no_change_is_applied_twice,
    no_change_is_lost,
    only_done_runs_change_state,
    committed_runs_do_not_overlap,
    nobody_sees_half_a_transfer,
    tokens_rise,
    commits_follow_the_order_of_sending,
    events_follow_the_order_of_commits,
    a_loss_stops_the_fleet,
    only_a_loss_stops_the_fleet,
    composed_jobs_keep_their_promises,
    nothing_is_left_behind,
    daemons_exit_only_as_told,
]


def check(history: History) -> dict[str, list[str]]:
    """The violations, by the name of the rule; empty if every promise was kept."""
    commits = Commits(history)
    found = {rule.__name__: list(rule(history, commits)) for rule in RULES}
    return {name: violations for name, violations in found.items() if violations}
