//! The table of what each kind of ending means for a job: alone, in a batch, and with a database.

use std::time::Duration;

use serde_json::value::RawValue;

use super::*;
use crate::config::Config;
use crate::database::{CommittedTransaction, RevokeAnswer};
use crate::job::{EachJob, FollowUp, Keys};
use crate::worker::{CallEnd, CalledJob, CalledJobs, ClaimResult, outcomes_of_call};

const CONFIG: &str = r#"
    namespace = "n"
    amqp.url = "amqp://localhost"
    bounds.state = "1KiB"
    databases.main.url = "postgres://localhost/main"
    jobs.single = { queue = "single", id = "${payload.id}", write = ["a"], retry.attempts = 3 }
    jobs.batch = { queue = "batch", write = ["a"], batch.size = 10, retry.attempts = 3 }
    jobs.database = { queue = "database", id = "${payload.id}", database = "main", retry.attempts = 3 }
    jobs.both = { queue = "both", id = "${payload.id}", database = "main", batch.size = 10 }
"#;
const TIMEOUT: Option<Interruption> = Some(Interruption::Timeout(Period(Duration::from_secs(5))));
const CANCEL: Option<Interruption> = Some(Interruption::Cancel);
const DRAIN: Option<Interruption> = Some(Interruption::Drain);
const LEASE_LOST: Option<Interruption> = Some(Interruption::LeaseLost);

fn json(text: &str) -> Box<RawValue> {
    RawValue::from_string(text.to_owned()).unwrap()
}

fn replied(reply: Reply) -> HandlerResult {
    HandlerResult::Replied(reply)
}

fn done(done: Done) -> HandlerResult {
    replied(Reply::Done(done))
}

fn sets(key: &str) -> Done {
    Done::new().set(key, &1).unwrap()
}

fn enqueues(job: &str, payload: &str) -> Done {
    Done { enqueue: vec![FollowUp::new(job.into(), json(payload), Duration::ZERO)], ..Done::new() }
}

fn retry() -> Reply {
    Reply::Retry { error: "no".into(), after: None }
}

fn reject() -> Reply {
    Reply::reject("no".into())
}

fn stopped() -> HandlerResult {
    HandlerResult::Stopped { hint: None }
}

fn describe(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Done(Success { was_done_before: true, .. }) => "done before".to_owned(),
        Outcome::Done(Success { contradiction: Some(_), .. }) => "contradicted".to_owned(),
        Outcome::Done(Success { state, outputs, .. }) => {
            format!("done: {} set, {} sent", state.len(), outputs.enqueue.len())
        }
        Outcome::Dead { cause, attempts } => format!("{} after {attempts}", cause.reason.as_str()),
        Outcome::RerunInReplica(RerunCause::BatchFailed(_)) => "split".to_owned(),
        Outcome::RerunInReplica(cause) => format!("again: {cause:?}"),
        Outcome::Duplicate(_) => "duplicate".to_owned(),
        Outcome::Retried { .. } => "retried".to_owned(),
        Outcome::Deferred(_) => "deferred".to_owned(),
        other => format!("{other:?}").to_lowercase(),
    }
}

/// Describes the outcomes of a call for so many `jobs`, which have the ids 0, 1 and so on. Each has
/// spent so many attempts. The last job is the cancelled one, and the only one with a record.
fn outcomes(name: &str, jobs: usize, spent: u32, end: CallEnd) -> Vec<String> {
    let config = &Config::from_toml(CONFIG).unwrap();
    let keys = &Keys::new(vec!["a".into()], vec!["read".into()]);
    let ids: Vec<_> = (0..jobs).map(|index| index.to_string()).collect();
    let members = ids.iter().enumerate().map(|(index, id)| CalledJob {
        id,
        keys,
        attempts: Attempts { spent, unrouted: 0, allowed: 3 },
        defer_replies: 0,
        is_cancelled: index == jobs - 1,
        can_send_again: index == jobs - 1,
        has_place: false,
    });
    let call =
        CalledJobs { name, settings: &config.jobs[name], config, members: members.collect() };
    outcomes_of_call(end, &call).iter().map(describe).collect()
}

#[test]
fn each_ending_of_a_single_job_has_its_outcome() {
    let large = Done::new().set("a", &"x".repeat(2000)).unwrap();
    let cases = [
        (done(sets("a")), None, "done: 1 set, 0 sent"),
        (done(enqueues("single", r#"{"id": 1}"#)), None, "done: 0 set, 1 sent"),
        (replied(retry()), None, "retried"),
        (replied(reject()), None, "rejected after 1"),
        (replied(Reply::TooLarge { error: "no".into() }), None, "too_large after 1"),
        (replied(Reply::Defer { after: None }), None, "deferred"),
        (replied(Reply::Unavailable { error: "no".into() }), None, "again: HandlerUnavailable"),
        (HandlerResult::Unavailable, None, "again: HandlerUnavailable"),
        (HandlerResult::Disconnected { error: "no".into() }, None, "retried"),
        // A `done` reply that cannot be committed fails.
        (done(sets("read")), None, "retried"),
        (done(large), None, "too_large after 1"),
        (done(enqueues("unknown", "1")), None, "retried"),
        (done(enqueues("single", r#"{"id": 0}"#)), None, "retried"),
        // A job that was told to stop keeps finished work, unless it was cancelled.
        (done(sets("a")), TIMEOUT, "done: 1 set, 0 sent"),
        (done(sets("a")), DRAIN, "done: 1 set, 0 sent"),
        (done(sets("a")), LEASE_LOST, "done: 1 set, 0 sent"),
        (done(sets("a")), CANCEL, "cancelled"),
        (done(sets("read")), DRAIN, "requeued"),
        (stopped(), TIMEOUT, "retried"),
        (HandlerResult::Abandoned, TIMEOUT, "retried"),
        (replied(reject()), TIMEOUT, "retried"),
        (replied(reject()), DRAIN, "requeued"),
        (stopped(), LEASE_LOST, "again: LeaseLost"),
        (stopped(), CANCEL, "cancelled"),
    ];
    for (row, (result, interruption, expected)) in cases.into_iter().enumerate() {
        let end = CallEnd { result, interruption, claims: Vec::new() };
        assert_eq!(outcomes("single", 1, 0, end), [expected], "row {row}");
    }
}

#[test]
fn only_the_last_attempt_makes_a_dead_letter_and_unrouted_tries_count_apart() {
    for (spent, expected) in [(1, "retried"), (2, "exhausted after 3"), (7, "exhausted after 8")] {
        let end = CallEnd { result: replied(retry()), interruption: None, claims: Vec::new() };
        assert_eq!(outcomes("single", 1, spent, end), [expected]);
    }
    let cases = [
        (DeathReason::Unrouted, 0, "retried"),
        (DeathReason::Unrouted, 2, "unrouted after 3"),
        (DeathReason::Template, 0, "template after 2"),
    ];
    for (reason, unrouted, expected) in cases {
        let attempts = Attempts { spent: 2, unrouted, allowed: 3 };
        assert_eq!(describe(&attempts.undecodable(FailureCause::new(reason, "no"))), expected);
    }
}

#[test]
fn a_batch_shares_a_success_and_spends_no_attempt_on_a_failure_of_all() {
    let sends = || Done { state: sets("a").state, ..enqueues("single", r#"{"id": 1}"#) };
    let failing = |index, reply| {
        let each = EachJob { failed: vec![(index, reply)], results: None };
        done(Done { each: Some(each.into()), ..sends() })
    };
    let (carrier, other) = ("done: 1 set, 1 sent", "done: 0 set, 0 sent");
    let cases = [
        (done(sends()), None, [other, carrier]),
        (failing(1, retry()), None, [carrier, "retried"]),
        (failing(0, reject()), None, ["rejected after 1", carrier]),
        (failing(2, retry()), None, ["split"; 2]),
        (done(sends().results([1]).unwrap()), None, ["split"; 2]),
        (done(sets("read")), None, ["split"; 2]),
        (replied(retry()), None, ["split"; 2]),
        (replied(reject()), None, ["split"; 2]),
        (stopped(), TIMEOUT, ["split"; 2]),
        (replied(Reply::Defer { after: None }), None, ["deferred"; 2]),
        (stopped(), DRAIN, ["requeued"; 2]),
        (stopped(), LEASE_LOST, ["again: LeaseLost"; 2]),
        (done(sends()), CANCEL, ["again: OtherJobCancelled", "cancelled"]),
    ];
    for (row, (result, interruption, expected)) in cases.into_iter().enumerate() {
        let end = CallEnd { result, interruption, claims: Vec::new() };
        assert_eq!(outcomes("batch", 2, 0, end), expected, "row {row}");
    }
    let end = CallEnd { result: replied(retry()), interruption: None, claims: Vec::new() };
    assert_eq!(outcomes("batch", 1, 0, end), ["retried"]);
}

/// A commit that has stored a follow-up for `job`.
fn commit(job: &str, is_expired: bool) -> CommittedTransaction {
    CommittedTransaction {
        idempotency_key: "key".into(),
        outputs: Some(format!(r#"{{"enqueue": [{{"job": "{job}", "payload": 1}}]}}"#)),
        is_autocommit: false,
        is_expired,
        is_confirmed: false,
        awaits_sender: false,
    }
}

#[test]
fn the_database_outranks_the_reply() {
    use HandlerResult::Unavailable;
    let committed = || ClaimResult::Committed(commit("batch", false));
    let unused = |was_stopped| ClaimResult::Unused { was_stopped };
    let cases = [
        (committed(), done(enqueues("batch", "2")), None, "done: 0 set, 2 sent"),
        (committed(), done(enqueues("unknown", "2")), None, "done: 0 set, 1 sent"),
        (committed(), done(sets("a")), None, "done: 0 set, 1 sent"),
        (committed(), replied(reject()), None, "done: 0 set, 1 sent"),
        (committed(), stopped(), CANCEL, "done: 0 set, 1 sent"),
        (ClaimResult::Committed(commit("unknown", false)), done(Done::new()), None, "retried"),
        (ClaimResult::DoneBefore(commit("batch", false)), Unavailable, None, "done before"),
        (ClaimResult::DoneBefore(commit("batch", true)), Unavailable, None, "duplicate"),
        (ClaimResult::Uncommitted("no".into()), done(Done::new()), DRAIN, "uncommitted after 1"),
        (unused(false), replied(reject()), TIMEOUT, "rejected after 1"),
        (unused(true), replied(reject()), TIMEOUT, "retried"),
        (ClaimResult::Void, replied(retry()), None, "again: HandlerUnavailable"),
        (ClaimResult::Busy, Unavailable, TIMEOUT, "deferred"),
        (ClaimResult::Busy, Unavailable, CANCEL, "cancelled"),
        (ClaimResult::NotIssued, Unavailable, TIMEOUT, "again: HandlerUnavailable"),
        (ClaimResult::Unknown, done(Done::new()), DRAIN, "requeued"),
    ];
    for (row, (claim, result, interruption, expected)) in cases.into_iter().enumerate() {
        let end = CallEnd { result, interruption, claims: vec![claim] };
        assert_eq!(outcomes("database", 1, 0, end), [expected], "row {row}");
    }
}

#[test]
fn in_a_batch_the_database_decides_for_each_job() {
    use RevokeAnswer::{Unused, Void};
    let committed = || RevokeAnswer::Committed(commit("batch", false));
    let failed = || RevokeAnswer::Failed(r#"{"index": 1, "outcome": "reject"}"#.into());
    let failing = |index| {
        let each = EachJob { failed: vec![(index, retry())], results: None };
        done(Done { each: Some(each.into()), ..Done::new() })
    };
    let (sent, uncommitted) = ("done: 0 set, 1 sent", "uncommitted after 1");
    let cases = [
        ([committed(), committed()], replied(retry()), None, [sent; 2]),
        ([committed(), failed()], stopped(), TIMEOUT, [sent, "rejected after 1"]),
        ([committed(), failed()], stopped(), CANCEL, [sent, "rejected after 1"]),
        ([committed(), failed()], failing(1), None, [sent, "rejected after 1"]),
        // The second job would send the reply's messages, had it not failed.
        (
            [committed(), failed()],
            done(enqueues("batch", "2")),
            None,
            ["done: 0 set, 2 sent", "rejected after 1"],
        ),
        ([committed(), committed()], failing(0), None, ["contradicted", sent]),
        ([Unused, Unused], replied(retry()), None, ["split"; 2]),
        ([Unused, Unused], stopped(), CANCEL, ["again: OtherJobCancelled", "cancelled"]),
        ([Unused, Unused], done(Done::new()), None, [uncommitted; 2]),
        ([Unused, Unused], failing(0), None, ["retried", uncommitted]),
        ([Void, Void], replied(retry()), None, ["again: HandlerUnavailable"; 2]),
        ([Void, committed()], replied(retry()), None, ["again: HandlerUnavailable", sent]),
    ];
    for (row, (answers, result, interruption, expected)) in cases.into_iter().enumerate() {
        let claims = ClaimResult::after_run(answers.into(), &result, interruption.is_some());
        assert_eq!(
            outcomes("both", 2, 0, CallEnd { result, interruption, claims }),
            expected,
            "row {row}"
        );
    }
}
