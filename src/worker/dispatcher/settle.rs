//! The dispatcher's part of settling. A job that has ended waits until Redis's replicas have what its outcome
//! rests on, as a failover could otherwise undo a commit that was acked. Then `worker::settle` takes over.

use super::state::{AwaitedStep, Dispatcher};
use super::table::MissingEntry;
use crate::admission::JobId;
use crate::store::Replication;
use crate::worker::event::JobEvent;
use crate::worker::job::Job;
use crate::worker::outcome::{Deferral, Outcome};
use crate::worker::series::progress::SeriesPermission;
use crate::worker::settle::{ack_at_once, needs_only_an_ack, settle};

impl Dispatcher {
    /// Takes a job with which admission is done out of the table, and has its outcome carried out.
    pub(super) fn settle(&mut self, id: JobId) -> Result<(), MissingEntry> {
        let job = self.remove_job(id)?;
        // A job that only goes on waiting in the broker relies on nothing that Redis has said.
        let goes_on_waiting = matches!(
            job.outcome,
            Some(Outcome::Requeued | Outcome::Deferred(Deferral::Waiting { .. }))
        );
        if goes_on_waiting {
            self.series.cut_unless_in_turn(id);
        } else if !matches!(job.outcome, Some(Outcome::Done(_))) {
            self.series.cut_after(id);
        }
        // `redis_position` is the position up to which Redis's replicas must have all writes.
        if job.redis_position.is_none() || goes_on_waiting {
            self.settle_in_turn(id, job);
        } else {
            self.unreplicated.push_back((id, job));
        }
        Ok(())
    }

    /// Settles a job, unless it is ahead of its turn in a series.
    pub(super) fn settle_in_turn(&mut self, id: JobId, job: Box<Job>) {
        if !job.holds_place() {
            let is_place_freed = true;
            self.series.remove(id, is_place_freed);
        }
        match self.series.permission_to_settle(id) {
            SeriesPermission::Now => self.settle_now(id, job),
            SeriesPermission::Later => {
                drop(self.awaiting_turn.insert(id, AwaitedStep::Settle(job)))
            }
            SeriesPermission::Never => self.return_to_sequencer(id, job),
        }
    }

    /// Forgets a job whose delivery has been acked or handed back.
    pub(super) fn note_settled(&mut self, id: JobId, is_place_freed: bool) {
        self.admission.settled(id);
        self.series.remove(id, is_place_freed);
    }

    fn settle_now(&mut self, id: JobId, mut job: Box<Job>) {
        let outcome = match job.outcome.take() {
            // Only the job's database knew that it was done. It has committed just so that Redis knows too.
            Some(Outcome::Done(success)) if success.was_done_before => {
                Outcome::Duplicate(success.outputs)
            }
            outcome => outcome.unwrap_or(Outcome::Requeued),
        };
        if needs_only_an_ack(&job, &outcome) {
            ack_at_once(job, &outcome);
            return self.admission.settled(id);
        }
        self.spawn_with(
            id,
            job,
            |job| async move { JobEvent::Settled(id, settle(job, outcome).await) },
        );
    }

    /// Settles the jobs that need wait for Redis's replicas no longer, in the order in which they ended.
    pub(super) fn settle_replicated(&mut self) {
        while let Some(replication) = self.replication_of_oldest()
            && replication != Replication::Pending
            && let Some((id, mut job)) = self.unreplicated.pop_front()
        {
            if replication == Replication::Undone {
                // A failover or a restart has lost the commit, and with it the freeing of the job's place.
                job.has_freed_place = false;
                // What a job with a database has done stands whatever Redis has kept. Any other job
                // is delivered again, and then runs again or is found done.
                if job.database().is_none() {
                    job.outcome = Some(Outcome::Requeued);
                }
            }
            self.settle_in_turn(id, job);
        }
    }

    /// Says how far the oldest of the waiting jobs has come, and asks Redis's replicas to confirm it.
    fn replication_of_oldest(&mut self) -> Option<Replication> {
        let (_, job) = self.unreplicated.front()?;
        let durability = self.durability.as_mut()?.borrow_and_update();
        let replication = durability.replication(job.redis_position?);
        if replication == Replication::Pending {
            // An urgent confirmation is asked for at once, and any other within some milliseconds. That delay is
            // affordable while more jobs have yet to end (`jobs`) than wait here.
            let is_urgent = self.unreplicated.len() >= self.jobs.len();
            job.store()?.want_confirmation(is_urgent);
        }
        // No commit of state is acked before the witness could tell of its loss.
        let waits_for_witness =
            job.delivery.can_be_acked() && !self.shared.witness.allows_acks(&durability);
        Some(if waits_for_witness { Replication::Pending } else { replication })
    }

    /// While Redis is down, the jobs that wait for its replicas must not keep others out of the window.
    pub(super) fn hold_up_unreplicated(&mut self) {
        if self.shared.store.as_ref().is_some_and(|store| !store.is_up()) {
            for &(id, _) in &self.unreplicated {
                self.admission.held_up(id);
            }
        }
    }
}
