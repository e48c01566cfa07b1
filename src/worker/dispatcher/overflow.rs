//! The dispatcher's part of setting jobs aside. Each overflow queue has one publish under way at a time, which takes
//! the jobs that are ready for it. So they reach that queue in their order, and share the broker's confirms.

use std::time::UNIX_EPOCH;

use tokio::sync::mpsc::UnboundedSender;

use super::state::{Dispatcher, OverflowQueueState};
use super::table::MissingEntry;
use crate::admission::{JobId, Time};
use crate::job::BacklogId;
use crate::worker::event::{IntakeCommand, JobEvent};
use crate::worker::outcome::{Deferral, Outcome};
use crate::worker::settle::set_aside_together;

/// A publish takes at most a part of the widest window, so that the broker delivers more while it stores these.
const MAX_COPIES_AT_ONCE: usize = 512;

impl Dispatcher {
    pub(super) fn on_overflow_queue_opened(
        &mut self,
        queue: usize,
        number: usize,
        commands: UnboundedSender<IntakeCommand>,
    ) {
        let overflow = &mut self.queues[queue].overflow;
        overflow.resize_with(overflow.len().max(number + 1), OverflowQueueState::default);
        overflow[number].intake.commands = Some(commands);
        self.admission.overflow_queue_opened(queue, number);
    }

    /// Has a job that waits replaced with a copy: in the overflow queue `to`, or else at the back of its queue.
    pub(super) fn defer(
        &mut self,
        id: JobId,
        to: Option<usize>,
        backlog: Option<BacklogId>,
        waiting_since: Time,
    ) -> Result<(), MissingEntry> {
        let deferral =
            Deferral::Waiting { waiting_since: Some(UNIX_EPOCH + waiting_since), backlog };
        let job = self.jobs.get_mut(id)?;
        job.outcome = Some(Outcome::Deferred(deferral));
        let Some(number) = to else { return self.settle(id) };
        let job = self.remove_job(id)?;
        self.queues[job.queue].overflow[number].to_copy.push_back((id, job));
        Ok(())
    }

    /// Starts a publish to each overflow queue that has jobs to take and none under way.
    pub(super) fn start_copies(&mut self) {
        for (queue, state) in self.queues.iter_mut().enumerate() {
            for (number, overflow) in state.overflow.iter_mut().enumerate() {
                if overflow.is_copying || overflow.to_copy.is_empty() {
                    continue;
                }
                overflow.is_copying = true;
                let count = overflow.to_copy.len().min(MAX_COPIES_AT_ONCE);
                let (ids, mut jobs): (Vec<_>, Vec<_>) = overflow.to_copy.drain(..count).unzip();
                for (&id, job) in ids.iter().zip(&mut jobs) {
                    let events = self.events.clone();
                    job.on_held_up = Some(Box::new(move || events.send(JobEvent::HeldUp(id))));
                }
                let events = self.events.clone();
                tokio::spawn(async move {
                    set_aside_together(jobs, number).await;
                    events.send(JobEvent::SetAside { queue, overflow: number, jobs: ids });
                });
            }
        }
    }

    pub(super) fn on_set_aside(&mut self, queue: usize, number: usize, jobs: Vec<JobId>) {
        self.queues[queue].overflow[number].is_copying = false;
        jobs.into_iter().for_each(|id| self.admission.settled(id));
    }
}
