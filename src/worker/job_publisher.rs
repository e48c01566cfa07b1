//! Publishing on behalf of one job that is being settled. Each message is tried until the broker has
//! confirmed it. A job that must wait for that is held up and counts as unsettled, so it stops no other job.
//!
//! A job that is *held up* takes no room in its queue's window. The *unsettled* jobs show in a metric, and after
//! some seconds in the replica's readiness. With `GaveUp`, the job's delivery must go back to the broker.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::answer_bodies;
use super::job::Job;
use super::redis_calls::GaveUp;
use super::unsettled::HELD_UP_AFTER;
use crate::backoff::{Backoff, EarlierTries, retry};
use crate::broker::{AnswerKind, BrokerError, NewJob};

/// Only our own acks make room in a job's own queue, so the job cannot wait for room there without end.
/// After this long its messages go through the shortest delay queue, which keeps them until there is room.
const DETOUR_AFTER: Duration = Duration::from_secs(10);
const DETOUR_DELAY: Duration = Duration::from_millis(100);
/// The pause after the broker has found a message too large. Its limit seldom changes.
const TOO_LARGE_PAUSE: Duration = Duration::from_secs(30);
/// A producer that has waited longer than this for its answer is not worth holding a job for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// `None` if the broker has confirmed the messages, or its error if it has found one of them too large.
pub(super) type TooLarge = Option<BrokerError>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum IfTooLarge {
    Return,
    /// The message is tried until the broker's limit is raised, or the replica drains.
    KeepTrying,
}

/// What one try to publish is told of the tries before it.
pub(super) struct PublishTry<'a> {
    /// The indexes of the messages that the last try could not get into a full queue, if that is why it failed.
    refused: Option<&'a [usize]>,
    /// The job's own queue, if the messages have been refused for `DETOUR_AFTER`.
    stuck_queue: Option<&'a str>,
}

impl PublishTry<'_> {
    /// The delay with which to publish to `queue`, for a message that is due after `delay`.
    pub fn delay_to(&self, queue: &str, delay: Duration) -> Duration {
        if self.stuck_queue == Some(queue) { delay.max(DETOUR_DELAY) } else { delay }
    }
}

pub(super) struct JobPublisher<'a> {
    pub job: &'a Job,
    /// Further jobs of the same queue whose messages are published with those of `job`.
    others: &'a [&'a Job],
    /// The jobs' serials among the queue's unsettled jobs, from when they are first held up.
    unsettled_serials: OnceLock<Vec<u64>>,
    may_have_sent_twice: AtomicBool,
}

impl Drop for JobPublisher<'_> {
    fn drop(&mut self) {
        for &serial in self.unsettled_serials.get().into_iter().flatten() {
            self.job.shared.unsettled[self.job.queue].remove(serial);
        }
    }
}

impl<'a> JobPublisher<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self::for_several(job, &[])
    }

    pub fn for_several(job: &'a Job, others: &'a [&'a Job]) -> Self {
        Self { job, others, unsettled_serials: OnceLock::new(), may_have_sent_twice: false.into() }
    }

    /// Whether a try has failed in a way that leaves open if the broker took its message.
    pub fn may_have_sent_twice(&self) -> bool {
        self.may_have_sent_twice.load(Ordering::Relaxed)
    }

    /// Repeats `publish` until the broker has confirmed it, or `is_wanted` says no.
    pub async fn retry<F: Future<Output = Result<(), BrokerError>>>(
        &self,
        is_wanted: impl Fn() -> bool,
        if_too_large: IfTooLarge,
        mut publish: impl FnMut(PublishTry) -> F,
    ) -> Result<TooLarge, GaveUp> {
        let draining = &self.job.shared.draining;
        let mut first_refused = None;
        let try_once = |EarlierTries { last_error, is_worth_a_warning }: EarlierTries<
            BrokerError,
        >| {
            let refused = match last_error {
                Some(BrokerError::Refused { indexes }) => Some(&indexes[..]),
                _ => None,
            };
            first_refused = first_refused.or(refused.map(|_| Instant::now()));
            let is_stuck = first_refused.is_some_and(|since| since.elapsed() >= DETOUR_AFTER);
            let stuck_queue = is_stuck.then(|| self.job.queue_name());
            // The future is boxed, as settling has many places that publish, and each would carry its size.
            let publishing = Box::pin(publish(PublishTry { refused, stuck_queue }));
            async move {
                let Err(error) = self.await_confirm(publishing, first_refused.is_some()).await
                else {
                    return Ok(None);
                };
                let is_too_large = matches!(error, BrokerError::TooLarge { .. });
                if is_too_large && (if_too_large == IfTooLarge::Return || draining.is_cancelled()) {
                    return Ok(Some(error));
                }
                self.note_held_up(&error);
                self.may_have_sent_twice.fetch_or(error.may_have_published(), Ordering::Relaxed);
                if is_worth_a_warning || is_too_large {
                    warn!("cannot publish, so the job is held: {error}");
                }
                if is_too_large {
                    draining.run_until_cancelled(sleep(TOO_LARGE_PAUSE)).await;
                }
                Err(error)
            }
        };
        match retry(Backoff::reconnecting(), draining, is_wanted, try_once).await {
            // With `KeepTrying`, only a drain ends the tries of a message that is too large.
            Ok(Some(_)) if if_too_large == IfTooLarge::KeepTrying => Err(GaveUp),
            sent => sent.or(Err(GaveUp)),
        }
    }

    async fn await_confirm(
        &self,
        mut publishing: impl Future<Output = Result<(), BrokerError>> + Unpin,
        was_refused: bool,
    ) -> Result<(), BrokerError> {
        loop {
            match timeout(HELD_UP_AFTER, &mut publishing).await {
                Ok(result) => return result,
                Err(_) if self.job.shared.broker.is_blocked() => {
                    self.note_held_up(&BrokerError::Blocked);
                }
                // The refusal of an earlier try tells the operator more than that this one is slow.
                Err(_) if was_refused => {}
                Err(_) => self.note_held_up(&BrokerError::TimedOut),
            }
        }
    }

    fn note_held_up(&self, cause: &BrokerError) {
        let unsettled = &self.job.shared.unsettled[self.job.queue];
        let hold_up = |job: &&Job| {
            job.note_held_up();
            unsettled.add()
        };
        let all = || [self.job].iter().chain(self.others).map(hold_up).collect();
        for &serial in self.unsettled_serials.get_or_init(all) {
            unsettled.set_cause(serial, cause.to_string());
        }
    }

    /// Publishes messages that the job has produced. If the broker has taken the delivery back, its redelivery could
    /// send them, but none comes if the job's queue has been deleted. So the tries go on even then, unless the
    /// replica drains.
    pub async fn send_all<T: Copy, F: Future<Output = Result<(), BrokerError>>>(
        &self,
        mut messages: Vec<T>,
        publish: impl Fn(Vec<T>, PublishTry) -> F,
    ) -> Result<TooLarge, GaveUp> {
        let is_wanted =
            || self.job.delivery.can_be_acked() || !self.job.shared.draining.is_cancelled();
        if !is_wanted() {
            return Err(GaveUp);
        }
        let try_once = |this_try: PublishTry| {
            // Only the refused messages are tried again, or more than the queue holds would never get in.
            if let Some(indexes) = this_try.refused {
                messages = indexes.iter().map(|&index| messages[index]).collect();
            }
            publish(messages.clone(), this_try)
        };
        self.retry(is_wanted, IfTooLarge::Return, try_once).await
    }

    pub async fn enqueue(
        &self,
        queue: &str,
        jobs: Vec<NewJob<'_>>,
        delay: Duration,
    ) -> Result<TooLarge, GaveUp> {
        self.send_all(jobs, |jobs, this_try| {
            let delay = this_try.delay_to(queue, delay);
            async move { self.job.shared.broker.enqueue(queue, &jobs, delay).await }
        })
        .await
    }

    /// Answers with a job's result, if its producer is to be answered.
    pub async fn answer_result(&self, result: &RawValue) {
        if self.job.is_to_be_answered() {
            self.answer(AnswerKind::Done, answer_bodies::of_result(self.job.message(), result))
                .await;
        }
    }

    /// As `answer_result`, for a job that is not done. Its handler may have `given` the answer.
    pub async fn answer_error(&self, kind: AnswerKind, error: &str, given: Option<&RawValue>) {
        if self.job.is_to_be_answered() {
            let body = answer_bodies::of_error(self.job.message(), error, given);
            self.answer(kind, vec![&body]).await;
        }
    }

    /// Sends each of `bodies` in turn to the message's `reply_to`. No job fails over that.
    async fn answer(&self, kind: AnswerKind, bodies: Vec<&str>) {
        let (broker, request) = (&self.job.shared.broker, &self.job.message().properties);
        for body in bodies {
            let answering = self.send_all(vec![body], |_, _| broker.answer(request, kind, body));
            let error = match timeout(ANSWER_TIMEOUT, Box::pin(answering)).await {
                Ok(Ok(None)) => continue,
                Ok(Err(GaveUp)) => return,
                Ok(Ok(Some(too_large))) => too_large,
                Err(_) => BrokerError::TimedOut,
            };
            return warn!("gave up answering on reply_to: {error}");
        }
    }
}
