//! A delivery once it has been prepared: all that settling it takes, and the job that it is.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use serde_json::value::RawValue;
use tracing::error_span;

use super::fate::Fate;
use super::guard::{Suspicion, Verdict};
use super::job_log::JobLog;
use super::link::Link;
use super::shared::Shared;
use crate::admission::{Mode, Needs};
use crate::broker::Delivery;
use crate::config::{CommitMode, Config, JobConfig};
use crate::decode::Timing;
use crate::job::{Identity, Message, digest, name_messages};
use crate::store::{DebouncedJob, LockRequest, Outputs, Position, Receipt};
use crate::telemetry::Span;

/// A delivery, with all that settling it takes.
pub(super) struct Received {
    pub delivery: Delivery,
    /// The config at the time of its arrival.
    pub config: Arc<Config>,
    pub queue: usize,
    /// Its type and id, where they are known.
    pub job_type: Option<usize>,
    pub id: Option<Arc<str>>,
    /// Its idempotency key under each of the claim's former records.
    pub former_keys: Vec<String>,
    /// Attempts spent before this delivery's run.
    pub attempts: u32,
    pub timing: Timing,
    /// Set once it is known to be a job that can run.
    pub claim: Option<Arc<LockRequest>>,
    /// Set if its job has receipts.
    pub receipt: Option<Receipt>,
    /// Redis's replicas must have all writes up to this position before it is settled.
    pub position: Option<Position>,
    /// Its commit in Redis has freed its place in an ordered queue.
    pub has_freed_place: bool,
    /// Set with the claim, for a job that has a `debounce`.
    pub debounced: Option<Arc<DebouncedJob>>,
    pub span: Span,
    /// With `log.jobs`.
    pub log: Option<Box<JobLog>>,
}

/// A delivery that is to run.
pub(super) struct Runnable {
    pub job_type: usize,
    pub id: Arc<str>,
    pub claim: Arc<LockRequest>,
    pub suspicion: Option<Arc<Suspicion>>,
    /// It has a `debounce` or is a `then` job, and Redis has not been asked about that yet.
    pub needs_look_up: bool,
    pub children: Option<Arc<RawValue>>,
}

/// A delivery, and the job that it is or else its fate.
pub(super) type Prepared = (Received, Result<Runnable, Fate>);

impl Received {
    pub fn name<'a>(&self, shared: &'a Shared) -> Option<&'a str> {
        self.job_type.map(|index| &*shared.types[index].name)
    }

    pub fn database<'a>(&self, shared: &'a Shared) -> Option<&'a Link> {
        shared.types[self.job_type?].database.as_deref()
    }

    /// Whether it is a redelivery whose earlier delivery Redis has yet to find.
    pub fn is_unmatched(&self) -> bool {
        self.receipt.is_some() && self.delivery.lineage().is_unmatched
    }

    /// The fate of a duplicate that has not run. A producer's second message sends nothing again: that
    /// is for the first message to do, and a ring of jobs would otherwise go round for ever.
    pub fn duplicate(&self, outputs: Outputs) -> Fate {
        let lineage = self.delivery.lineage();
        // Outputs with no lineage are from format 1, where any duplicate may be the one to send them.
        let sends_again = lineage.was_redelivered
            || lineage.is_replayed
            || outputs.lineage.as_deref().is_none_or(|committed| self.has_lineage(committed));
        Fate::Duplicate(if sends_again { outputs } else { outputs.without_messages() })
    }

    /// Takes a lineage as receipts name it.
    pub fn has_lineage(&self, lineage: &str) -> bool {
        self.receipt.as_ref().is_some_and(|receipt| receipt.name().lineage() == lineage)
    }

    pub fn is_to_be_answered(&self, shared: &Shared) -> bool {
        let message = self.delivery.message();
        message.properties.reply_to.is_some()
            && (message.own_headers.awaited
                || self.config.queues[&shared.queues[self.queue]].answer)
    }

    /// Whether a job that is done with these outputs has anything to send before its ack.
    pub fn has_to_send(&self, shared: &Shared, outputs: &Outputs) -> bool {
        let tells_fan_in = self.delivery.message().own_headers.origin.is_some();
        outputs.has_messages() || self.is_to_be_answered(shared) || tells_fan_in
    }

    /// Whether it has a place in an ordered queue that no commit has freed.
    pub fn holds_place(&self) -> bool {
        self.delivery.message().own_headers.place.is_some() && !self.has_freed_place
    }

    /// Gives each follow-up and each published message the id that it had when the job was first done.
    pub fn name_follow_ups(&self, shared: &Shared, outputs: &mut Outputs) {
        let (Some(job), Some(id)) = (self.name(shared), &self.id) else { return };
        if let Some(receipt) = self.receipt.as_ref().filter(|_| outputs.has_messages()) {
            outputs.lineage.get_or_insert_with(|| receipt.name().lineage().to_owned());
        }
        let published = outputs.publish.iter().map(|message| &message.id);
        let jobs = outputs.enqueue.iter().map(|next| &next.id);
        if jobs.chain(published).all(Option::is_some) && outputs.then.is_none() {
            return;
        }
        let former = outputs.former.and_then(|index| self.former_keys.get(index).cloned());
        let parent = former.unwrap_or_else(|| {
            let settings = &self.config.jobs[job];
            let body = settings.id.is_none().then_some(self.delivery.message().body.as_slice());
            Identity { queue: &settings.queue, job, id, body }.idempotency_key()
        });
        name_messages(&parent, &mut outputs.enqueue, &mut outputs.publish);
        if let Some(then) = &mut outputs.then {
            // A database gives its `then` a new name each time that it is read.
            if let Some(lineage) =
                outputs.lineage.as_ref().filter(|_| self.database(shared).is_some())
            {
                then.name = digest(&[lineage.as_bytes()]);
            }
            // A parent that runs twice has two fan-ins, and each has a `then` job of its own.
            let fan_in = digest(&[then.name.as_bytes()]);
            then.job.id.get_or_insert_with(|| format!("{parent}-then-{}", &fan_in[..8]));
        }
    }

    /// The span that names the job in log lines.
    pub fn log_span(&self, shared: &Shared) -> tracing::Span {
        let id = self.id.as_deref().or(self.delivery.message().properties.message_id.as_deref());
        error_span!(
            "job",
            job = self.name(shared).unwrap_or_default(),
            id,
            trace_id = self.span.trace_id()
        )
    }
}

impl Runnable {
    pub fn awaits_verdict(&self) -> bool {
        self.suspicion
            .as_ref()
            .is_some_and(|suspicion| matches!(suspicion.verdict(), Verdict::Undecided))
    }

    pub fn needs(&self, settings: &JobConfig, config: &Config, message: &Message) -> Needs {
        let claim = &self.claim;
        let exclusive = claim.write_locks().map(|lock| (lock, Mode::Exclusive));
        let shared = claim.read_locks().chain(claim.limit_lock()).map(|lock| (lock, Mode::Shared));
        let alone = self.suspicion.as_ref().is_some_and(|suspicion| suspicion.must_run_alone());
        let ack_timeout = *config.amqp.ack_timeout;
        Needs {
            job_type: self.job_type,
            locks: exclusive.chain(shared).collect(),
            asks_redis: claim.needs_redis(),
            grouped: settings.commit == CommitMode::Grouped && !alone,
            batch: settings.batch.map_or(0, |batch| if alone { 1 } else { batch.size }),
            has_limit: claim.limit.is_some(),
            alone,
            waiting_since: message
                .own_headers
                .waiting_since
                .and_then(|since| since.duration_since(UNIX_EPOCH).ok()),
            max_wait: settings.max_wait(),
            // It can still run to its timeout within the broker's.
            max_hold: (ack_timeout.saturating_sub(*settings.timeout) / 2).max(ack_timeout / 10),
        }
    }
}
