//! Only a live lease saves a checkpoint, and of two runs that overlap the later one decides.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::to_raw_value;

use super::table::Table;
use crate::job::{Keys, Message};
use crate::store::script::MAIN_SOURCE;
use crate::store::{CheckpointName, CheckpointWrite, LockRequest};

const LEASE_MS: u64 = 1000;

struct Runs(Table, Arc<CheckpointName>);

impl Runs {
    fn new() -> Self {
        Self(
            Table::open(MAIN_SOURCE),
            CheckpointName::new(&[("q", "export")], "may", &Message::default()),
        )
    }

    /// Starts a run that only reads a key, and so may overlap with another.
    fn start(&mut self, owner: &str) {
        let keys = Keys::new(Vec::new(), vec!["k".to_owned()]).into();
        let request =
            LockRequest { lease: Duration::from_millis(LEASE_MS), keys, ..LockRequest::default() };
        self.0.run_call("s", |call| call.acquire(owner, &request, &[])).unwrap();
    }

    /// Sends the owner's name as a checkpoint, with a release or a renewal. Returns whether Redis now has that.
    fn saves(&mut self, owner: &str, is_release: bool) -> bool {
        let write = CheckpointWrite::new("export", &self.1, &to_raw_value(owner).unwrap(), None);
        let sent = self.0.run_call("s", |call| match is_release {
            true => call.release(owner, Some(&write), None),
            false => call.renew(owner, false, None, Some(&write)),
        });
        sent.unwrap();
        self.0.field(&self.1.keys[0], &self.1.field).is_some_and(|value| value.contains(owner))
    }
}

#[test]
fn a_checkpoint_is_saved_up_to_the_last_moment_of_its_lease() {
    for is_release in [false, true] {
        for (overdue_ms, is_saved) in [(0, true), (1, false)] {
            let mut runs = Runs::new();
            runs.start("s.1");
            // This call does the upkeep, so the next still finds the request, even if that has expired.
            runs.0.pass(LEASE_MS - 1);
            runs.0.run_call("s", |_| {}).unwrap();
            runs.0.pass(overdue_ms);
            assert_eq!(runs.saves("s.1", is_release), is_saved, "{is_release} {overdue_ms}");
        }
    }
}

#[test]
fn an_earlier_run_that_still_has_its_lease_cannot_replace_the_checkpoint_of_a_later_one() {
    let mut runs = Runs::new();
    runs.start("s.1");
    runs.start("s.2");
    assert_eq!(["s.1", "s.2", "s.1"].map(|owner| runs.saves(owner, false)), [true, true, false]);
}
