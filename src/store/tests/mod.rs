//! The lock table's script against a model. `LEASEHOLD_TEST_SEEDS=5000` makes the search longer.

mod calls;
mod fleet;
mod model;
mod table;

use std::collections::HashSet;
use std::rc::Rc;

use super::scripts::TABLE_SOURCE as SOURCE;
use calls::{Action, Ask, Call, LIMITS};
use fleet::Fleet;
use table::Table;

/// The error is the promise that was broken.
type Verdict<T = ()> = Result<T, String>;

const SEEDS: u64 = 20;
/// The search for an objection to a broken script ends at the first one, or here.
const MOST_SEEDS: u64 = 100;

/// Text of the script, what it is broken into, and the objection that this must raise.
const BREAKS: &[(&str, &str, &str)] = &[
    ("if mode == locks.WRITE then return locks.readers_until(name, 1) end", "", "overlap"),
    (
        "readers_until(limit.name, limit.running)",
        "readers_until(limit.name, limit.running + 1)",
        "overlap",
    ),
    ("holder, \"NX\")", "holder)", "overlap"),
    ("all_free or try(", "true or try(", "overlap"),
    ("locks.are_unwanted(added, {}) and ", "", "a follower"),
    ("(limit.burst - 1)", "limit.burst", "the rate was exceeded"),
    (
        " or not passed[claim.name] and queued_until(claim, request.ticket)",
        "",
        "an older waiter was passed",
    ),
    ("[name] = passed == 0", "[name] = true", "an older waiter was passed"),
    ("local MAX_MOVES = 3", "local MAX_MOVES = 300", "an older waiter was passed"),
    ("\"(\" .. integer(ticket) or", "\"+inf\" or", "was not woken"),
    ("for _, name in ipairs(request.writes) do locks.touch(name) end", "", "was not woken"),
    ("context.changed = changed", "changed = {} context.changed = changed", "was not woken"),
    (" or mode == LIMIT then notify", " then notify", "was not woken"),
    (
        "math.max(context.last_token + 1, context.now_us)\n",
        "context.now_us\n",
        "the token did not rise",
    ),
    ("request and request.expires > context.now and request or nil", "request", ""),
    ("  locks.hold(request)\n  return operation", "  return operation", ""),
    ("holder ~= owner or tonumber(expires)", "not holder or tonumber(expires)", "expected"),
    (" or tonumber(expires) <= context.now then return false", " then return false", "expected"),
    ("if writer_until and writer_until > context.now then", "if false then", "overlap"),
    ("request.token, request.label = except.token, except.label", "", ""),
    ("request.token ~= operation.token", "not request.token", ""),
    ("and earlier_answer(proof, stamp, writes, first)", "and false", "expected"),
    ("redis.sha1hex(value) ~= versions[i] or ", "", "expected Conflict"),
    (" or locks.held_until(\"lock:\" .. request.state[i], mode)", "", "expected Conflict"),
    ("  if record then\n", "  if false then\n", "a duplicate was misjudged"),
    (
        "import(\"lines\").drop(request) end",
        "import(\"requests\").forget(request.owner) end",
        "is left over",
    ),
    ("and request.optimistic then request.token", "and false then request.token", "older token"),
    (
        "if any_session then sweep_requests(",
        "if false then sweep_requests(",
        "expired requests are left over",
    ),
];

#[test]
fn no_run_of_calls_brings_overlap_deadlock_starvation_a_falling_token_or_a_leftover() {
    let seeds = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(SEEDS, |n| n.parse().unwrap());
    let seen: HashSet<String> = (0..seeds).flat_map(|n| Fleet::play(SOURCE, n).unwrap()).collect();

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
    let mut missed = Vec::new();
    for (text, broken, expected) in BREAKS {
        assert_eq!(SOURCE.matches(text).count(), 1, "the script must hold {text:?} once");
        let source = SOURCE.replace(text, broken);
        let mut objections = (0..MOST_SEEDS).filter_map(|seed| Fleet::play(&source, seed).err());
        // An error of Lua's would show only that the break was clumsy.
        if !objections.any(|why| why.contains(expected) && !why.contains("Lua failed")) {
            missed.push(text);
        }
    }
    assert!(missed.is_empty(), "the model missed the breaks of {missed:#?}");
}

#[test]
fn a_call_serves_a_bounded_number_of_waiters_and_the_next_calls_serve_the_rest() {
    let mut table = Table::open(SOURCE);
    // When the key comes free the limit does not, so each waiter moves on to the limit's line.
    let ask = Rc::new(Ask {
        lease: 60_000,
        keys: vec!["a"],
        writes: 1,
        limit: Some(LIMITS[2]),
        ..Ask::default()
    });
    let call =
        |number: usize, action| Call { owner: format!("x.{number}"), ask: ask.clone(), action };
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
