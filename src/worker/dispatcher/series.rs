//! The dispatcher's part of a series: taking in its jobs, and doing what `worker::series::progress` says.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::state::{AwaitedStep, Call, Dispatcher};
use super::table::MissingEntry;
use crate::admission::{JobId, PerJob, Source};
use crate::telemetry::OutcomeLabel;
use crate::worker::event::LocalDelivery;
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::prepare::decoding::decode_now;
use crate::worker::prepare::{needs_look_up, prepare_with_receipt};
use crate::worker::series::QUICK_JOB;
use crate::worker::series::progress::SeriesAction;
use crate::worker::shared::CommitTarget;

impl Dispatcher {
    /// Makes a job of a local delivery. A delivery that is dropped here goes back to the sequencer.
    pub(super) fn add_to_series(&mut self, local: LocalDelivery) -> Result<(), MissingEntry> {
        let LocalDelivery { queue, delivery, bytes, decoded, receipt, series } = local;
        let source = Source::work_queue(queue);
        if series.is_cut() || !self.admission.has_room_for(source, bytes) {
            series.cut();
            return Ok(());
        }
        // The config may have been reloaded while the sequencer held the message.
        let decoded = decoded
            .filter(|decoded| Arc::ptr_eq(&decoded.config, &self.shared.config()))
            .map_or_else(|| decode_now(&self.shared, queue, &delivery), |decoded| *decoded);
        let job = prepare_with_receipt(&self.shared, queue, delivery, decoded, receipt);
        // A job that cannot simply run is left to the usual way through the broker. The place of a job in a batch can
        // outlast its ack, so a series could not tell when the next job has its turn.
        let is_in_batch = job.settings().is_some_and(|settings| settings.batch.is_some());
        if job.outcome.is_some() || needs_look_up(&job) || is_in_batch {
            series.cut();
            return Ok(());
        }
        self.last_job_id += 1;
        let id = self.last_job_id;
        self.admission.delivered(id, source, bytes, None);
        self.jobs.insert(id, job);
        let is_grouped = matches!(self.type_of(id)?.commit_target, CommitTarget::RedisGrouped);
        self.series.add(id, series, is_grouped);
        Ok(())
    }

    pub(super) fn carry_out_for_series(
        &mut self,
        action: SeriesAction,
    ) -> Result<(), MissingEntry> {
        match action {
            // A job may have been withdrawn since, as when it is cancelled.
            SeriesAction::Admit(id) => match self.jobs.get(id) {
                Ok(job) if self.must_not_start(job) => self.withdraw(id, Outcome::Cancelled),
                Ok(_) => self.tell_admission_of_needs(id),
                Err(_) => Ok(()),
            },
            SeriesAction::Ungroup(id) => {
                self.admission.ungroup(id);
                Ok(())
            }
            SeriesAction::Resume(id) => match self.awaiting_turn.remove(id)? {
                AwaitedStep::Start { group, lock_wait } => {
                    // Admission counts the job as running, so a pause or a drain has not handed it back.
                    if !self.queues[self.jobs.get(id)?.queue].is_open {
                        self.series.cut_off(id);
                    }
                    self.admission.began_late(id);
                    self.start_call(PerJob::from([id]), group, lock_wait)
                }
                AwaitedStep::Settle(job) => {
                    self.settle_in_turn(id, job);
                    Ok(())
                }
            },
            SeriesAction::Withdraw(id) => self.withdraw(id, Outcome::Requeued),
            // Another replica may have a slot for the job. One of a fast type waits for something else, such as Redis.
            SeriesAction::Overdue(id) => {
                let is_slow = self.type_of(id).is_ok_and(|it| !it.is_fast.load(Ordering::Relaxed));
                let returns_unchanged = true;
                if is_slow && self.admission.withdraw(id, returns_unchanged) {
                    self.series.cut_off(id);
                    self.jobs.get_mut(id)?.outcome = Some(Outcome::Requeued);
                }
                Ok(())
            }
        }
    }

    /// Tells the sequencer which jobs to keep in this replica. A call that lasts long shows that before it has ended.
    pub(super) fn note_fast_types(&self) {
        let is_long = |(_, call): &(_, &Call)| self.now - call.handler.started >= QUICK_JOB;
        let long_calls: Vec<_> = self
            .calls
            .iter()
            .filter(is_long)
            .filter_map(|(&id, _)| self.type_of(id).ok())
            .collect();
        for job_type in &self.shared.types {
            let is_fast = self.admission.is_fast(job_type.index, long_calls.len())
                && !long_calls.iter().any(|its_type| its_type.index == job_type.index);
            job_type.is_fast.store(is_fast, Ordering::Relaxed);
        }
    }

    /// Gives a job that has been cut off back to the sequencer. The broker has not seen it come and go, so it counts
    /// only if it has committed. It is then found a duplicate when it has its turn, and sends what it has to.
    pub(super) fn return_to_sequencer(&mut self, id: JobId, job: Box<Job>) {
        if matches!(job.outcome, Some(Outcome::Done(_))) {
            job.finish(OutcomeLabel::Done);
        }
        let is_place_freed = false;
        self.note_settled(id, is_place_freed);
    }
}
