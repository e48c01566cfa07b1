//! Tests the main script against models. `LEASEHOLD_TEST_SEEDS=5000` makes the search longer.
//!
//! `table.rs` runs the script in a real Redis. `fleet.rs` sends it random lock operations from
//! `operations.rs`, and `model.rs` judges the answers. `places.rs` does both for an ordered queue.

mod checkpoints;
mod fleet;
mod model;
mod operations;
mod places;
mod table;

use std::collections::HashSet;
use std::rc::Rc;

use super::script::MAIN_SOURCE;
use fleet::Fleet;
use operations::{Action, LIMITS, TestOperation, TestRequest};
use places::OrderedQueue;
use table::Table;

/// The result of a check against a model. The error names the promise that was broken.
type Verdict<T = ()> = Result<T, String>;

const SEEDS: u64 = 20;
/// The search for an objection to a broken script ends at the first one, or here.
const MAX_SEEDS: u64 = 100;

/// Deliberate faults. Each has a text of the script, its replacement, and the objection that the model
/// must raise.
const BREAKS: &[(&str, &str, &str)] = &[
    ("if mode == locks.WRITE then return locks.readers_until(name, 1) end", "", "overlap"),
    (
        "readers_until(limit.name, limit.running)",
        "readers_until(limit.name, limit.running + 1)",
        "overlap",
    ),
    ("return are_all_free or try(", "return true or try(", "overlap"),
    ("if taken[locks[at]] then", "if false then", "overlap"),
    ("(all_free or try(", "(true or try(", "overlap"),
    ("is_free and fits_limit(", "fits_limit(", "a follower"),
    ("(limit.burst - 1)", "limit.burst", "the rate was exceeded"),
    (
        " or not passed[lock.name] and queued_until(lock, request.ticket)",
        "",
        "an older waiter was passed",
    ),
    ("[name] = passed == 0", "[name] = true", "an older waiter was passed"),
    ("local MAX_MOVES = 3", "local MAX_MOVES = 300", "an older waiter was passed"),
    ("\"(\" .. integer(ticket) or", "\"+inf\" or", "was not woken"),
    (
        "for _, name in ipairs(request.writes) do locks.mark_line_changed(name) end",
        "",
        "was not woken",
    ),
    ("context.changed = changed", "changed = {} context.changed = changed", "was not woken"),
    (" or mode == LIMIT then notify", " then notify", "was not woken"),
    (
        "math.max(context.last_token + 1, context.now_us)\n",
        "context.now_us\n",
        "the token did not rise",
    ),
    ("request and request.expires > context.now and request or nil", "request", ""),
    ("  locks.hold(request)\n  return operation", "  return operation", ""),
    (
        " or string.find(holder, owner, 1, true) ~= 1 then return false end\n",
        " then return false end\nexpiry = string.match(holder, ' .*')\n",
        "expected",
    ),
    ("if expiries[expiry] <= context.now then", "if false then", "expected"),
    ("if writer_until and writer_until > context.now then", "if false then", "overlap"),
    ("request.token, request.label = except.token, except.label", "", ""),
    ("request.token == operation.token", "request.token", ""),
    ("and earlier_answer(proof, stamp, writes, first)", "and false", "expected"),
    ("redis.sha1hex(value) ~= versions[i] or ", "", "expected Conflict"),
    (" or locks.held_until(\"lock:\" .. request.state[i], mode)", "", "expected Conflict"),
    ("  if record then\n", "  if false then\n", "a duplicate was misjudged"),
    (
        "import(\"lines\").drop(request)",
        "import(\"requests\").forget(request.owner)",
        "is left over",
    ),
    ("and request.optimistic then request.token", "and false then request.token", "older token"),
    (
        "if any_session then sweep_requests(",
        "if false then sweep_requests(",
        "expired requests are left over",
    ),
];

/// Deliberate faults in the places of an ordered queue, in the form of `BREAKS`.
const BREAKS_OF_PLACES: &[(&str, &str, &str)] = &[
    ("at % 2 == 0 and \"readers:\"", "false and \"readers:\"", "the wrong turn"),
    ("while at < 2 * writes + #job.reads do", "while at < 2 * writes do", "the wrong turn"),
    ("job and not self:blockers(place, job)() and", "job and", "too early"),
    ("    self:consider(reader, pass)\n", "", "was not told"),
    ("    elseif writer then\n", "    elseif false then\n", "was not told"),
    ("if not self.has_postponed then self:notify", "if false then self:notify", "was not told"),
    ("return self:postpone(key, reader) end", "return end", "was not told"),
    ("if change.frees then", "if true then", ""),
    ("if job and job.sender and self:call(", "if false and self:call(", ""),
    ("context.integer(rank - 1)", "context.integer(0)", "the wrong predecessors"),
    ("      predecessors = nil\n", "", "the wrong predecessors"),
    ("member_job and member_job.has_ended and", "member_job and", ""),
    ("member_job and member_job.has_ended and", "false and", ""),
    ("if was_due then self:call(", "if false then self:call(", "the wrong places are due"),
    ("    queue:advance({ left }, context.now)\n", "", "was not told"),
];

/// Plays a seed against a script, and returns the sorts of event that it saw.
type Play = fn(&str, u64) -> Verdict<HashSet<String>>;

fn events_of_all_seeds(play: Play) -> HashSet<String> {
    let seeds = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(SEEDS, |n| n.parse().unwrap());
    (0..seeds).flat_map(|seed| play(MAIN_SOURCE, seed).unwrap()).collect()
}

#[test]
fn a_place_has_its_turn_exactly_when_no_earlier_one_conflicts_with_it() {
    let seen = events_of_all_seeds(OrderedQueue::play);

    for event in ["postponed work", "a place behind a halt", "a batch"] {
        assert!(seen.contains(event), "no run had: {event}");
    }
}

#[test]
fn no_run_of_calls_brings_overlap_deadlock_starvation_a_falling_token_or_a_leftover() {
    let seen = events_of_all_seeds(Fleet::play);

    let answers = ["Granted", "Waiting", "Duplicate", "Held", "Lost", "Committed", "Conflict"];
    let notices = ["Granted by notice", "Waiting by notice", "Duplicate by notice"];
    for event in
        answers.into_iter().chain(notices).chain(["a waiter in all of its lines", "a follower"])
    {
        assert!(seen.contains(event), "no run had: {event}");
    }
}

#[test]
fn the_model_objects_to_a_broken_script() {
    expect_objections(Fleet::play, BREAKS);
}

#[test]
fn the_model_objects_to_broken_places() {
    expect_objections(OrderedQueue::play, BREAKS_OF_PLACES);
}

fn expect_objections(play: Play, breaks: &[(&str, &str, &str)]) {
    let mut missed = Vec::new();
    for (text, broken, expected) in breaks {
        assert_eq!(MAIN_SOURCE.matches(text).count(), 1, "the script must hold {text:?} once");
        let source = MAIN_SOURCE.replace(text, broken);
        let mut objections = (0..MAX_SEEDS).filter_map(|seed| play(&source, seed).err());
        // An error of Lua's would show only that the break was clumsy.
        if !objections.any(|why| why.contains(expected) && !why.contains("Lua failed")) {
            missed.push(text);
        }
    }
    assert!(missed.is_empty(), "the model missed the breaks of {missed:#?}");
}

#[test]
fn a_call_serves_a_bounded_number_of_waiters_and_the_next_calls_serve_the_rest() {
    let mut table = Table::open(MAIN_SOURCE);
    // When the key comes free the limit does not, so each waiter moves on to the limit's line.
    let spec = Rc::new(TestRequest {
        lease: 60_000,
        keys: vec!["a"],
        writes: 1,
        limit: Some(LIMITS[2]),
        ..TestRequest::default()
    });
    let call = |number: usize, action| TestOperation {
        owner: format!("x.{number}"),
        spec: spec.clone(),
        action,
    };
    (0..=1000).for_each(|number| drop(table.run("x", &[call(number, Action::Acquire)]).unwrap()));

    let mut served = vec![table.run("x", &[call(0, Action::Release)]).unwrap().notices.len()];
    while !table.unfinished.is_empty() {
        served.push(table.run("x", &[]).unwrap().notices.len());
    }
    assert!(
        served.iter().sum::<usize>() >= 1000 && served.iter().all(|&count| count <= 40),
        "{served:?}"
    );
}
