//! The lock table's script against a model. `LEASEHOLD_TEST_SEEDS=5000` makes the search longer.

mod calls;
mod fleet;
mod model;
mod table;

use std::collections::HashSet;

use super::wire::SOURCE;
use fleet::Fleet;

/// The error is the promise that was broken.
type Verdict<T = ()> = Result<T, String>;

const SEEDS: u64 = 20;
/// The search for an objection to a broken script ends at the first one, or here.
const MOST_SEEDS: u64 = 100;

/// Text of the script, what it is broken into, and the objection that this must raise.
const BREAKS: &[(&str, &str, &str)] = &[
    ("if mode == WRITE then return readers_until(name, 1) end", "", "overlap"),
    (
        "readers_until(limit.name, limit.running)",
        "readers_until(limit.name, limit.running + 1)",
        "overlap",
    ),
    ("(limit.burst - 1)", "limit.burst", "the rate was exceeded"),
    (" or queued_until(claim, request.ticket)", "", "an older waiter was passed"),
    ("is_uncontended(request, name) and grant", "grant", ""),
    ("local MAX_MOVES = 3", "local MAX_MOVES = 300", "an older waiter was passed"),
    ("\"(\" .. integer(ticket) or", "\"+inf\" or", "was not woken"),
    ("for _, name in ipairs(request.writes) do touch(name) end", "", "was not woken"),
    (" or mode == LIMIT then notify", " then notify", "was not woken"),
    ("math.max(last_token + 1, NOW_US)", "NOW_US", "the token did not rise"),
    ("if request.expires > NOW then return request end", "do return request end", ""),
    ("  hold(request)\n  return operation", "  return operation", ""),
    ("if load(request.owner) then return renew", "if false then return renew", ""),
    ("request and stands_in(request, name) then", "request and request.line then", ""),
    ("request.token ~= operation.token", "not request.token", "expected"),
    ("is = earlier_answer(operation, stamp)", "is = \"lost\"", "expected"),
    ("redis.sha1hex(value) ~= versions[i] or ", "", "expected Conflict"),
    (" or held_until(\"lock:\" .. request.state[i], mode)", "", "expected Conflict"),
    ("  if record then\n", "  if false then\n", "a duplicate was misjudged"),
    ("keep_until(readers_key(name), request.expires)", "", "is left over"),
    ("keep_until(line_key(claim.name), request.expires)", "", "is left over"),
    ("and request.optimistic then request.token", "and false then request.token", "older token"),
    ("if #answers == 0 then sweep() end", "", "expired requests are left over"),
];

#[test]
fn no_run_of_calls_brings_overlap_deadlock_starvation_a_falling_token_or_a_leftover() {
    let seeds = std::env::var("LEASEHOLD_TEST_SEEDS").map_or(SEEDS, |n| n.parse().unwrap());
    let seen: HashSet<String> = (0..seeds).flat_map(|n| Fleet::play(SOURCE, n).unwrap()).collect();

    let answers = ["Granted", "Waiting", "Duplicate", "Held", "Lost", "Committed", "Conflict"];
    let notices = ["Granted by notice", "Waiting by notice", "Duplicate by notice"];
    for event in answers.into_iter().chain(notices).chain(["a waiter in all of its lines"]) {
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
