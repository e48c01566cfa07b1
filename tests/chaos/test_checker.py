"""Each of the checker's rules passes a sound history, and fails one that breaks its promise."""

import json
from dataclasses import asdict, replace

import pytest

from chaos.checker import RULES, check
from chaos.history import DeadLetter, History, Job, Loss, Run, Span, read_runs

UNSET = {"balance": 0, "run": None, "fence": 0}
A, B = "account:a", "account:b"
MOVE = {A: -5, B: 5}


class Bank(History):
    """Builds a history. Run n takes the time from n to n + 0.5, and has the token n."""

    def run(self, job_id, change=MOVE, *, read=(), commit=True, **fields):
        number = len(self.runs) + 1
        name, fence = f"r{number}", fields.pop("fence", number)
        saw = fields.pop("saw", {key: self.state.get(key, UNSET) for key in [*change, *read]})
        wrote = {
            key: {"balance": saw[key]["balance"] + amount, "run": name, "fence": fence}
            for key, amount in change.items()
        }
        run = Run(name, "transfer", job_id, None, fence, saw, wrote, "done", number, number + 0.5)
        self.runs[name] = run = replace(run, **fields)
        if all(job.id != job_id for job in self.jobs):
            self.jobs.append(Job(job_id, number - 0.2, confirmed=True))
        if commit:
            self.state |= wrote
            self.answered[name] = number + 0.6
        return run

    def audit(self, **fields):
        return self.run("audit", {"audits:0": 1}, read=[A, B], job="audit", **fields)

    def roll_back(self, job_id):
        before = dict(self.state)
        run = self.run(job_id)
        self.state = before
        return run


def void_group(bank, **second):
    """Two runs, the second on the first one's state. Neither is committed."""
    first = bank.run("g1", job="grouped", commit=False)
    return first, bank.run("g2", **{"job": "grouped", "saw": first.wrote, "commit": False} | second)


def uncommitted_state_in_another_replica(bank):
    void_group(bank, daemon=2)


def uncommitted_state_outside_a_group(bank):
    void_group(bank, job="transfer")


def group_answered_and_gone(bank):
    _, second = void_group(bank)
    bank.answered[second.name] = second.ended


def rejected_over_uncommitted_state(bank):
    _, second = void_group(bank, outcome="reject")
    bank.dead.append(DeadLetter("g2", "rejected", 1, second.name))


def failed_member_seen(bank):
    first, _ = void_group(bank)
    bank.runs[first.name] = replace(first, outcome="retry")


def group_committed_twice(bank):
    first = bank.run("t", job="grouped", commit=False)
    bank.run("t", job="grouped", saw=first.wrote)


def token_shared_in_a_group(bank):
    void_group(bank, fence=len(bank.runs) + 1)


def unfinished_job(bank):
    bank.run("t", commit=False)


def missing_follow_up(bank):
    bank.run("t")
    bank.jobs[-1] = replace(bank.jobs[-1], follow_up="receipt")


def healthy_job_dead(bank):
    bank.run("t", commit=False)
    bank.dead.append(DeadLetter("t", "crashed", 3))


def dead_too_soon(bank):
    bank.jobs.append(Job("t", 0, True, dies="exhausted"))
    bank.dead.append(DeadLetter("t", "exhausted", 2))


def committed_twice(bank):
    bank.run("t")
    bank.run("t")


def answered_and_gone(bank):
    bank.roll_back("t")


def follow_up_of_nothing(bank):
    parent = bank.run("t", commit=False)
    bank.run("receipt", {"receipts:0": 1}, parent=parent.name)


def answered_and_undone_by_a_failover(bank):
    bank.roll_back("t")
    bank.failovers.append(Span(0, 99))
    bank.run("t")


def seen_and_undone(bank, failover):
    """Two runs that nobody heard of, the second on the first one's state. Both run again."""
    first = bank.run("t", commit=False)
    second = bank.run("u", saw=first.wrote, commit=False)
    bank.failovers.append(failover)
    bank.run("t")
    bank.run("u")
    return second


def gone_though_replicated(bank):
    seen_and_undone(bank, Span(50, 60))


def gone_after_the_failover(bank):
    seen_and_undone(bank, Span(0, 1))


def rejected_over_state_that_a_failover_undid(bank):
    second = seen_and_undone(bank, Span(0, 99))
    bank.dead.append(DeadLetter("u", "rejected", 1, second.name))


def follow_up_undone_by_a_failover(bank):
    missing_follow_up(bank)
    bank.failovers.append(Span(0, 99))
    bank.run("receipt", {"receipts:0": 1}, commit=False)
    bank.jobs.pop()


def equal_messages(bank, commits):
    bank.jobs.append(Job("t", 0, confirmed=True, equal_messages=2, has_id=False))
    for _ in range(commits):
        bank.run("t", job="without_id")


def one_of_two_equal_messages_dropped(bank):
    equal_messages(bank, commits=1)


def two_equal_messages_committed_thrice(bank):
    equal_messages(bank, commits=3)


def maybe_done_with_an_id(bank):
    bank.run("t")
    bank.dead.append(DeadLetter("t", "maybe_done", 0))


def lose_data(bank, **changes):
    loss = Loss(3.7, 20, is_reported=True, has_committed=False, has_resumed=True)
    bank.losses.append(replace(loss, **changes))


def loss_unreported(bank):
    lose_data(bank, is_reported=False)


def commit_during_a_loss(bank):
    lose_data(bank, has_committed=True)


def told_during_a_loss_that_a_key_is_unset(bank):
    lose_data(bank)
    bank.run("t", saw={A: UNSET, B: UNSET}, commit=False)


def stop_with_no_loss(bank):
    lose_data(bank)
    bank.loss_reports.append((50, "Redis has lost data"))


def stop_that_outlasts_the_loss(bank):
    lose_data(bank, has_resumed=False)


def half_gone_in_a_failover(bank):
    before = bank.state[A]
    bank.run("t")
    bank.state[A] = before
    bank.failovers.append(Span(0, 99))


def retry_committed(bank):
    bank.run("t", outcome="retry")


def value_from_nowhere(bank):
    bank.state["audits:1"] = {"balance": 1, "run": "stranger", "fence": 1}


def value_altered(bank):
    bank.state["audits:0"] = bank.state["audits:0"] | {"balance": 7}


def writers_together(bank):
    bank.run("t", ended=99)
    bank.run("u")


def writer_beside_reader(bank):
    bank.audit(ended=99)
    bank.run("t")


def stale_optimist(bank):
    bank.run("u", saw=bank.run("t").saw, job="optimistic")


def torn_read(bank):
    bank.audit(saw=bank.state | {A: UNSET}, commit=False)


def token_repeated(bank):
    first = bank.run("t", {"audits:1": 1})
    bank.run("u", {"audits:2": 1}, fence=first.fence)
    bank.jobs.clear()


def token_below_its_predecessor(bank):
    bank.run("t", fence=0.5)
    bank.jobs.clear()


def token_rewound_by_a_failover(bank):
    lost = bank.roll_back("t")
    bank.failovers.append(Span(0, 99))
    bank.run("u", fence=lost.fence - 0.5)


def writers_out_of_order(bank):
    bank.is_ordered = True
    bank.jobs.append(Job("sent first", 0, confirmed=True))
    bank.run("sent second")
    bank.run("sent first")


def reader_ahead_of_a_writer(bank):
    bank.is_ordered = True
    bank.jobs.append(Job("sent first", 0, confirmed=True))
    bank.run("reader", {"audits:1": 1}, read=[A], job="audit")
    bank.run("sent first")


def events_out_of_order(bank):
    bank.is_ordered = True
    first, second = (bank.run(name, has_event=True) for name in ("paid", "shipped"))
    bank.events += [second.name, first.name, second.name]


def missing_event(bank):
    bank.run("t", has_event=True)


BREACHES = {
    "events_follow_the_order_of_commits": [events_out_of_order],
    "commits_follow_the_order_of_sending": [writers_out_of_order, reader_ahead_of_a_writer],
    "no_job_is_lost": [
        unfinished_job,
        missing_follow_up,
        missing_event,
        follow_up_undone_by_a_failover,
        one_of_two_equal_messages_dropped,
    ],
    "only_failing_jobs_die": [
        healthy_job_dead,
        dead_too_soon,
        maybe_done_with_an_id,
    ],
    "no_change_is_applied_twice": [
        committed_twice,
        group_committed_twice,
        two_equal_messages_committed_thrice,
    ],
    "no_change_is_lost": [
        answered_and_gone,
        follow_up_of_nothing,
        answered_and_undone_by_a_failover,
        rejected_over_state_that_a_failover_undid,
        gone_though_replicated,
        gone_after_the_failover,
        half_gone_in_a_failover,
        uncommitted_state_in_another_replica,
        uncommitted_state_outside_a_group,
        group_answered_and_gone,
        rejected_over_uncommitted_state,
    ],
    "only_done_runs_change_state": [
        retry_committed,
        value_from_nowhere,
        value_altered,
        failed_member_seen,
    ],
    "committed_runs_do_not_overlap": [writers_together, writer_beside_reader, stale_optimist],
    "nobody_sees_half_a_transfer": [torn_read, half_gone_in_a_failover],
    "tokens_rise": [
        token_repeated,
        token_below_its_predecessor,
        token_rewound_by_a_failover,
        token_shared_in_a_group,
    ],
    "a_loss_stops_the_fleet": [
        loss_unreported,
        commit_during_a_loss,
        told_during_a_loss_that_a_key_is_unset,
    ],
    "only_a_loss_stops_the_fleet": [stop_with_no_loss, stop_that_outlasts_the_loss],
    "composed_jobs_keep_their_promises": [lambda bank: bank.miscomposed.append("a second tick")],
    "nothing_is_left_behind": [lambda bank: bank.leftovers.append("a lock")],
    "daemons_exit_only_as_told": [lambda bank: bank.bad_exits.append("a panic")],
}


@pytest.fixture
def bank():
    bank = Bank()
    # It lost its lease, and ran on beside its successor to no effect.
    bank.run("first", commit=False, ended=99)
    bank.run("first")
    bank.audit()
    bank.jobs += [Job("unconfirmed", 0, False), Job("doomed", 0, True, dies="exhausted")]
    bank.dead.append(DeadLetter("doomed", "exhausted", 3))
    return bank


def test_a_sound_history_passes(bank):
    bank.is_ordered = True
    assert check(bank) == {}


@pytest.mark.parametrize(
    ("rule", "breach"),
    [(rule.__name__, breach) for rule in RULES for breach in BREACHES[rule.__name__]],
)
def test_a_broken_promise_is_caught(bank, rule, breach):
    breach(bank)
    assert rule in check(bank)


def test_an_event_may_come_again_after_a_later_one(bank):
    bank.is_ordered = True
    first, second = (bank.run(name, has_event=True) for name in ("paid", "shipped"))
    bank.events += [first.name, second.name, first.name]
    assert check(bank) == {}


def test_jobs_that_nobody_heard_of_may_run_again_after_a_failover(bank):
    seen_and_undone(bank, Span(0, 99))
    assert check(bank) == {}


@pytest.mark.parametrize("commits", [1, 2])
def test_each_of_two_equal_messages_is_done_or_maybe_done(bank, commits):
    equal_messages(bank, commits)
    bank.dead += [DeadLetter("t", "maybe_done", 0)] * (2 - commits)
    assert check(bank) == {}


@pytest.mark.parametrize(("delay", "passes"), [(-0.1, True), (0.1, True), (0.5, False)])
def test_an_equal_message_may_be_missing_only_if_a_fault_struck_the_others_ack(bank, delay, passes):
    equal_messages(bank, commits=1)
    [ended] = [run.ended for run in bank.runs.values() if run.id == "t"]
    bank.disturbed[0] = [Span(ended + delay, ended + 1)]
    assert (check(bank) == {}) == passes


def test_a_stop_for_a_real_loss_passes(bank):
    lose_data(bank)
    bank.loss_reports.append((10, "Redis has lost data"))
    assert check(bank) == {}


def test_a_group_that_is_never_committed_may_run_again(bank):
    void_group(bank)
    bank.run("g1", job="grouped")
    bank.run("g2", job="grouped")
    assert check(bank) == {}


def test_a_torn_line_hides_no_other_run(bank, tmp_path):
    lines = [json.dumps(asdict(run)) for run in bank.runs.values()]
    (tmp_path / "log").write_text("\n".join(["", lines[0][:40], *lines]))
    assert read_runs(tmp_path / "log") == bank.runs
