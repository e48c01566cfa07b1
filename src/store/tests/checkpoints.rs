//! Only a live lease saves a checkpoint, and of two runs that overlap the later one decides.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::to_raw_value;

use super::table::Table;
use crate::job::{Keys, Message};
use crate::store::script::MAIN_SOURCE;
use crate::store::{CheckpointDiscard, CheckpointName, CheckpointWrite, LockRequest};

const LEASE_MS: u64 = 1000;

/// A lock table in which all runs are of one job.
struct CheckpointTable {
    table: Table,
    name: Arc<CheckpointName>,
}

impl CheckpointTable {
    fn new() -> Self {
        let name = CheckpointName::new(&[("q", "export")], "may", &Message::default());
        Self { table: Table::open(MAIN_SOURCE), name }
    }

    /// Starts a run that only reads a key, and so may overlap with another. Returns its token.
    fn start(&mut self, owner: &str) -> Option<u64> {
        let keys = Keys::new(Vec::new(), vec!["k".to_owned()]).into();
        let request =
            LockRequest { lease: Duration::from_millis(LEASE_MS), keys, ..LockRequest::default() };
        let (reply, _) =
            self.table.run_call("s", |call| call.acquire(owner, &request, &[])).unwrap();
        reply.answers[0].token.into()
    }

    /// Sends the owner's name as a checkpoint, with a release or a renewal. Returns whether Redis now has that.
    fn saves(&mut self, owner: &str, is_release: bool) -> bool {
        let write = CheckpointWrite::new("export", &self.name, &to_raw_value(owner).unwrap(), None);
        let sent = self.table.run_call("s", |call| match is_release {
            true => call.release(owner, Some(&write), None),
            false => call.renew(owner, false, None, Some(&write)),
        });
        sent.unwrap();
        self.has_checkpoint_of(owner)
    }

    fn has_checkpoint_of(&mut self, owner: &str) -> bool {
        self.table
            .field(&self.name.keys[0], &self.name.field)
            .is_some_and(|value| value.contains(owner))
    }
}

#[test]
fn a_checkpoint_is_saved_up_to_the_last_moment_of_its_lease() {
    for is_release in [false, true] {
        for (overdue_ms, is_saved) in [(0, true), (1, false)] {
            let mut job = CheckpointTable::new();
            job.start("s.1");
            // This call does the upkeep, so the next still finds the request, even if that has expired.
            job.table.pass(LEASE_MS - 1);
            job.table.run_call("s", |_| {}).unwrap();
            job.table.pass(overdue_ms);
            assert_eq!(job.saves("s.1", is_release), is_saved, "{is_release} {overdue_ms}");
        }
    }
}

#[test]
fn an_earlier_run_that_still_has_its_lease_cannot_replace_the_checkpoint_of_a_later_one() {
    let mut job = CheckpointTable::new();
    job.start("s.1");
    job.start("s.2");
    assert_eq!(["s.1", "s.2", "s.1"].map(|owner| job.saves(owner, false)), [true, true, false]);
}

#[test]
fn the_end_of_an_earlier_run_does_not_discard_the_checkpoint_of_a_later_one() {
    for keeps_for_replay in [false, true] {
        let mut job = CheckpointTable::new();
        let runs = ["s.1", "s.2"].map(|owner| (owner, job.start(owner)));
        assert!(job.saves("s.2", false));
        let is_kept = runs.map(|(owner, token)| {
            let discard = CheckpointDiscard { name: job.name.clone(), keeps_for_replay, token };
            job.table.run_call("s", |call| call.release(owner, None, Some(&discard))).unwrap();
            job.has_checkpoint_of("s.2")
        });
        assert_eq!(is_kept, [true, false]);
    }
}
