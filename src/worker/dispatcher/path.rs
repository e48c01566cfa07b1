//! A job's life, from its delivery to its ack. Every kind of job goes through `advance`:
//!
//! ```text
//! decode → admit → lock → run → commit → send → free its place → ack
//! ```
//!
//! A job spends most of its life waiting between two of these steps. So `advance` is called each time
//! that something lets a job go on, takes the one step that follows from that, and returns. This is what
//! lets several jobs share one call of a handler, one commit and one call to Redis.

use super::state::Dispatcher;
use super::table::MissingEntry;
use crate::admission::{Action, GroupId, Source};
use crate::store::{LockClient, LockEvent};
use crate::telemetry::OutcomeLabel;
use crate::worker::event::{IntakeCommand, JobEvent};
use crate::worker::series::progress::SeriesAction;

/// What lets a job go on.
pub(super) enum PathEvent {
    /// Another task of this replica has received or finished something.
    Task(JobEvent),
    /// Admission has decided what happens next.
    Admission(Action),
    /// Redis has answered the lock request of a group, which is the jobs that run under that request.
    Redis(GroupId, LockEvent),
    /// The jobs before this one in its series have moved on.
    Series(SeriesAction),
}

impl Dispatcher {
    /// Takes the step that follows from `event`. It fails if the input names something that the dispatcher does not
    /// hold.
    pub(super) fn advance(&mut self, event: PathEvent) -> Result<(), MissingEntry> {
        use PathEvent::{Admission, Redis, Task};
        match event {
            // 1. Decode. RabbitMQ delivers as many messages as the queue's window allows, and each
            // becomes a job with an id and keys.
            Admission(Action::Resize { source, window }) => {
                self.command_intake(source, IntakeCommand::Resize(window))
            }
            Task(JobEvent::Delivered { queue, delivery, bytes }) => {
                self.decode(queue, delivery, bytes)?
            }
            // A job from this replica's own sequencer is in a series, which says when it is admitted and settled.
            Task(JobEvent::DeliveredLocally(local)) => self.add_to_series(*local)?,
            PathEvent::Series(action) => self.carry_out_for_series(action)?,
            // A delivery that is slow to decode comes back here. Some jobs are looked up in Redis before they are
            // admitted, such as a debounced job or a `then` job.
            Task(JobEvent::Decoded(id, job)) => self.look_up_or_admit(id, job)?,

            // 2. Admit. The job joins the replica's line for each of its keys, and waits for a slot.
            // After `max_wait` it is deferred, and in a drain or a pause it is handed back.
            Task(JobEvent::LookedUp(id, job)) => self.admit(id, job)?,
            Admission(Action::Defer { job, waiting_since }) => {
                self.defer(job, None, None, waiting_since)?
            }
            Admission(Action::HandBack { job }) => self.hand_back(job)?,
            // If the job's backlog is in the way of other jobs, it is set aside in an overflow queue, and is delivered
            // from there.
            Admission(Action::SetAside { job, to, backlog, waiting_since }) => {
                self.defer(job, to, Some(backlog), waiting_since)?
            }
            Task(JobEvent::SetAside { queue, overflow, jobs }) => {
                self.on_set_aside(queue, overflow, jobs)
            }
            Admission(Action::OpenOverflowQueues { queue, count }) => {
                self.queues[queue].want_overflow_queues(count)
            }
            Admission(Action::Count { queue, overflow }) => self
                .command_intake(Source { queue, overflow: Some(overflow) }, IntakeCommand::Count),

            // 3. Lock. The job asks Redis for its keys, and Redis grants them with their state. The
            // other jobs of a batch, or of a grouped commit, then join that request. `keeps` says which
            // locks the replica has just had, and may keep even if other replicas wait for them.
            Admission(Action::RequestLocks { group, job, keeps }) => {
                self.request_locks(group, job, keeps)?
            }
            // An answer can have been on its way when its request was released.
            Redis(group, _) if !self.groups.contains_key(&group) => {}
            Redis(group, LockEvent::Waiting { lock }) => self.admission.told_to_wait(group, &lock),
            Redis(group, LockEvent::Granted(grant)) => self.on_granted(group, grant)?,
            Admission(Action::Extend { group, jobs }) => self.extend_request(group, jobs)?,
            Redis(group, LockEvent::Extended(answers)) => self.on_extended(group, answers)?,
            // Redis can also say that the job is done already, or that it cannot have its keys.
            Redis(group, LockEvent::Duplicate(outputs)) => self.on_duplicate(group, outputs)?,
            Redis(group, LockEvent::Oversized(size)) => self.on_oversized(group, size)?,
            Redis(group, LockEvent::Refused(error)) => self.on_refused(group, &error)?,
            // The request has expired, or Redis is not available. It may be made again.
            Redis(group, LockEvent::Dropped(_)) => self.on_request_dropped(group),

            // 4. Run. The handler is called, and is stopped if the lease is about to end. How the call
            // ends gives each of its jobs an outcome.
            Admission(Action::Start { jobs, group, lock_wait }) => {
                self.start_call(jobs, group, lock_wait)?
            }
            Redis(group, LockEvent::Expiring(gone_by)) => self.on_lease_expiring(group, gone_by)?,
            Task(JobEvent::CallEnded { first, result, claims }) => {
                self.end_call(first, result, claims)?
            }

            // 5. Commit. In one step Redis writes the state, records the jobs as done and frees their
            // keys. With nothing to commit, the keys are only released. If the handler may still be at
            // work, they are left to lapse. `except` is a job of the group whose keys stay locked.
            Admission(Action::Commit { group, jobs, except }) => {
                self.commit(group, jobs, except)?
            }
            Redis(group, LockEvent::Committed(answer)) => self.on_committed(group, &answer)?,
            Admission(Action::Release { group }) => self.end_request(group, LockClient::release)?,
            Admission(Action::Abandon { group }) => {
                self.end_request(group, LockClient::forget_without_release)?
            }

            // 6. Send, free its place, and ack. Once Redis's replicas have the commit, `worker::settle`
            // takes these three steps in a task of its own. A job that is not done sends a copy of itself.
            Admission(Action::Settle { job }) => self.settle(job)?,
            // The job waits for a server. Its delivery is held up, so that it keeps no other out of the window.
            Task(JobEvent::HeldUp(job)) => self.admission.held_up(job),
            Task(JobEvent::Settled(job, label)) => {
                self.note_settled(job, label == Some(OutcomeLabel::Done))
            }
        }
        Ok(())
    }
}
