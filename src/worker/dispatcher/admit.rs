//! The first two steps of a job's path: decoding a delivery into a job, and giving that job to admission.

use std::time::UNIX_EPOCH;

use futures_util::FutureExt;

use super::state::Dispatcher;
use super::table::MissingEntry;
use crate::admission::{JobId, Mode, Needs, Source};
use crate::broker::{Delivery, DeliveryPurpose};
use crate::decode;
use crate::job::OwnHeaders;
use crate::telemetry::OutcomeLabel;
use crate::worker::event::JobEvent;
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::prepare::decoding::decode_now;
use crate::worker::prepare::{self, prepare, prepare_slowly, prepare_to_copy};
use crate::worker::shared::{CommitTarget, JobType};

impl Dispatcher {
    /// Makes a job of a delivery: at once, or else behind the queue's other deliveries that take time.
    pub(super) fn decode(
        &mut self,
        queue: usize,
        mut delivery: Delivery,
        bytes: usize,
    ) -> Result<(), MissingEntry> {
        if let Some(id) = self.disconnected_job_of(queue, &delivery) {
            return self.reconnect_job(id, delivery);
        }
        let source = Source { queue, overflow: delivery.overflow_number() };
        if !self.has_room_for(source, &delivery, bytes) {
            prepare::note_hand_back(&self.shared, queue, &delivery);
            self.queues[queue].hand_back(delivery);
            return Ok(());
        }
        self.last_job_id += 1;
        let (id, shared) = (self.last_job_id, &self.shared);
        let backlog = delivery.message().own_headers.set_aside.map(|set_aside| set_aside.backlog);
        self.admission.delivered(id, source, bytes, backlog);
        // Decoding another body could crash the daemon, which would cost this message one of its last deliveries.
        // Decoding does not pause for a draining channel's delivery, whose purpose is not `Run`. That channel holds its
        // ack back until just before it closes, which may take long.
        if delivery.is_near_delivery_limit() && delivery.purpose() == DeliveryPurpose::Run {
            shared.decoders.pause_until_ack(&mut delivery);
        }
        let decoding = &mut self.queues[queue].decoding;
        // A delivery must be copied, and not run, if it is near its delivery limit or is to be redistributed.
        let job = if delivery.must_be_copied() && decode::is_slow(delivery.message()) {
            // The copy must not wait for, or risk, the decoding of a body that may kill the daemon.
            prepare_to_copy(shared, queue, delivery)
        } else if decoding.is_empty() && !prepare::is_slow(&delivery) {
            let decoded = decode_now(shared, queue, &delivery);
            prepare(shared, queue, delivery, decoded)
        } else {
            let preparing = prepare_slowly(shared.clone(), queue, delivery);
            decoding.push_back(preparing.map(move |job| JobEvent::Decoded(id, job)).boxed());
            return Ok(());
        };
        self.look_up_or_admit(id, job)
    }

    /// Whether a delivery is taken, to be run or to be copied. If not, it is handed back.
    fn has_room_for(&mut self, source: Source, delivery: &Delivery, bytes: usize) -> bool {
        match delivery.purpose() {
            // Handing this delivery back would bring it still nearer its delivery limit.
            _ if delivery.is_near_delivery_limit() => true,
            DeliveryPurpose::Run => self.admission.has_room_for(source, bytes),
            // These two have come to a channel that is draining. To redistribute a delivery is to replace it
            // with a copy, which another channel gets.
            DeliveryPurpose::Redistribute => self.admission.has_bytes_for(source, bytes),
            DeliveryPurpose::HandBack => false,
        }
    }

    /// Finds the job that was running this very message when its connection dropped.
    fn disconnected_job_of(&self, queue: usize, delivery: &Delivery) -> Option<JobId> {
        if !delivery.is_redelivered() || !delivery.can_be_acked() {
            return None;
        }
        let is_same = |job: &Job| job.queue == queue && job.message() == delivery.message();
        self.disconnected
            .iter()
            .copied()
            .find(|&id| self.jobs.get(id).is_ok_and(|job| is_same(job)))
    }

    /// Makes a redelivery the delivery of a job that has gone on without its connection. So a job that
    /// is longer than its connections, or than the broker's ack timeout, still ends and is acked.
    fn reconnect_job(&mut self, id: JobId, redelivery: Delivery) -> Result<(), MissingEntry> {
        self.disconnected.remove(&id);
        self.admission.redelivered(id);
        let job = self.jobs.get_mut(id)?;
        job.delivery.replace_with(redelivery);
        if let Some(job_type) = &job.job_type {
            // Outcomes count deliveries, and this job has now had one more.
            job_type.metrics.outcomes.count(OutcomeLabel::Duplicate);
        }
        Ok(())
    }

    /// Admits a job, unless Redis must first be asked about it. That happens in a task of its own, for a
    /// redelivery's receipts or crashes, for a debounced job, and for a fan-in's `then` job.
    pub(super) fn look_up_or_admit(
        &mut self,
        id: JobId,
        job: Box<Job>,
    ) -> Result<(), MissingEntry> {
        if job.outcome.is_some() || self.must_not_start(&job) || !prepare::needs_look_up(&job) {
            return self.admit(id, job);
        }
        self.spawn_with(id, job, |mut job| async move {
            job.outcome = prepare::look_up(&mut job).await.err();
            JobEvent::LookedUp(id, job)
        });
        Ok(())
    }

    /// Puts a job into the table. One that has an outcome already is withdrawn at once, and so settled.
    pub(super) fn admit(&mut self, id: JobId, mut job: Box<Job>) -> Result<(), MissingEntry> {
        let outcome =
            job.outcome.take().or(self.must_not_start(&job).then_some(Outcome::Cancelled));
        self.jobs.insert(id, job);
        match outcome {
            Some(outcome) => self.withdraw(id, outcome),
            None => self.tell_admission_of_needs(id),
        }
    }

    pub(super) fn tell_admission_of_needs(&mut self, id: JobId) -> Result<(), MissingEntry> {
        let job = self.jobs.get(id)?;
        let mut needs = needs_of(job, &*self.type_of(id)?);
        needs.is_local = self.series.contains(id);
        // The jobs of a series must start in the order in which they are admitted.
        if let Some(connection) =
            self.queues[job.queue].connection.as_ref().filter(|_| !needs.is_local)
        {
            needs.priority = connection.priorities.rank(job.message().properties.priority);
        }
        needs.grouped &= self.series.may_be_grouped(id);
        self.admission.admit(id, needs);
        Ok(())
    }

    /// Ends a job that has not started with this outcome. A job that has started goes on.
    pub(super) fn withdraw(&mut self, id: JobId, outcome: Outcome) -> Result<(), MissingEntry> {
        if self.admission.withdraw(id, matches!(outcome, Outcome::Requeued)) {
            self.jobs.get_mut(id)?.outcome = Some(outcome);
        }
        Ok(())
    }

    /// Gives a job that has not started back to the broker.
    pub(super) fn hand_back(&mut self, id: JobId) -> Result<(), MissingEntry> {
        let job = self.remove_job(id)?;
        let queue = job.queue;
        let (delivery, _receipt) = job.finish(OutcomeLabel::Requeued);
        self.queues[queue].hand_back(delivery);
        let is_place_freed = false;
        self.note_settled(id, is_place_freed);
        Ok(())
    }
}

/// What admission must know of a job to say when it runs.
fn needs_of(job: &Job, job_type: &JobType) -> Needs {
    let (request, settings) = (&job.request, &job.config.jobs[&*job_type.name]);
    let exclusive = request.write_locks().map(|lock| (lock, Mode::Exclusive));
    let shared = request.read_locks().chain(request.limit_lock()).map(|lock| (lock, Mode::Shared));
    let alone = job.crash_history.as_ref().is_some_and(|history| history.must_run_alone());
    let OwnHeaders { waiting_since, deferrals, set_aside, .. } = job.message().own_headers;
    let ack_timeout = *job.config.amqp.ack_timeout;
    Needs {
        job_type: job_type.index,
        locks: exclusive.chain(shared).collect(),
        needs_redis: request.needs_redis(),
        grouped: matches!(job_type.commit_target, CommitTarget::RedisGrouped) && !alone,
        max_batch_size: settings.batch.map_or(0, |batch| if alone { 1 } else { batch.size }),
        has_limit: request.limit.is_some(),
        limit_running: request.limit.as_ref().and_then(|limit| limit.running),
        tenant: job.tenant.clone(),
        runs_alone: alone,
        deferrals,
        set_aside_at: set_aside.and_then(|it| it.at.duration_since(UNIX_EPOCH).ok()),
        waiting_since: waiting_since.and_then(|since| since.duration_since(UNIX_EPOCH).ok()),
        max_wait: settings.max_wait(),
        // A job that has waited this long is replaced with a copy. It may wait for half of what its own timeout leaves
        // of the broker's ack timeout, but for a tenth of the ack timeout at least.
        max_hold: (ack_timeout.saturating_sub(*settings.timeout) / 2).max(ack_timeout / 10),
        ..Needs::default()
    }
}
