//! Decoding a delivery in such a way that its body neither holds up the daemon nor keeps killing it.
//! `crate::decode` does the decoding itself.
//!
//! The *crash guard* keeps a *mark* while a redelivered body is decoded. Only a crash leaves the mark behind,
//! so a message's marks count the crashes. `shared.decoders` limits how many bodies are decoded at once, and
//! `queue` is always an index into `shared.queues`.

use std::sync::Arc;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::broker::{Delivery, DeliveryPurpose};
use crate::config::Config;
use crate::decode::{self, DecodedJob, MAX_QUICK_BODY};
use crate::job::{DeathReason, FailureCause, Message, digest};
use crate::worker::crash_guard::marks::{CrashVerdict, MAX_CRASHES, VERDICT_WAIT};
use crate::worker::shared::{JobType, Shared};

/// What a message is under one config.
pub(in crate::worker) struct DecodedMessage {
    pub config: Arc<Config>,
    pub job_type: Option<Arc<JobType>>,
    /// The job's id and keys, or why the job cannot run.
    pub decoded: Result<DecodedJob, FailureCause>,
}

/// What a delivery's body counts for in `bounds.held`, which is its size once it is inflated.
pub(in crate::worker) async fn held_size(shared: &Shared, delivery: &Delivery) -> usize {
    let (message, sent_size) = (delivery.message(), delivery.message().body.len());
    // A compressed body is not inflated if its delivery is only to be handed back or replaced with a copy.
    let will_be_inflated = delivery.purpose() == DeliveryPurpose::Run && !delivery.must_be_copied();
    if message.compression().is_none() || !will_be_inflated {
        return sent_size;
    }
    // `inflated_size` stops at the bound that it is given, so this try is quick enough for this thread.
    if sent_size < MAX_QUICK_BODY
        && let size @ ..MAX_QUICK_BODY = message.inflated_size(MAX_QUICK_BODY)
    {
        return size;
    }
    let (message, bound) = (message.clone(), shared.config().bounds.body.0);
    spawn_blocking(move || message.inflated_size(bound)).await.unwrap_or(bound)
}

fn decode(shared: &Shared, queue: usize, message: &Message, header_bytes: usize) -> DecodedMessage {
    let config = shared.config();
    let (name, decoded) =
        decode::route_and_decode(&config, &shared.queues[queue], message, header_bytes);
    DecodedMessage { job_type: name.and_then(|name| shared.type_named(name)), decoded, config }
}

/// Decodes on the caller's thread, which is right only for a small body that is not compressed.
pub(in crate::worker) fn decode_now(
    shared: &Shared,
    queue: usize,
    delivery: &Delivery,
) -> DecodedMessage {
    decode(shared, queue, delivery.message(), delivery.header_bytes())
}

/// Decodes any body. A large one can take more memory than the daemon may have, so if it has been
/// redelivered, the crash guard is asked first and the body is then decoded alone.
pub(in crate::worker) async fn decode_any_body(
    shared: &Arc<Shared>,
    queue: usize,
    delivery: &mut Delivery,
) -> DecodedMessage {
    let message = &delivery.message().clone();
    if !decode::is_slow(message) {
        return decode_now(shared, queue, delivery);
    }
    if !delivery.is_redelivered() {
        let _decoder = shared.decoders.take_one().await;
        return decode_on_a_thread(shared, queue, delivery).await;
    }
    let id = message.properties.message_id.as_deref().unwrap_or_default();
    let fingerprint = digest(&[shared.queues[queue].as_bytes(), id.as_bytes(), &message.body]);
    let history = loop {
        let history = shared.crash_guard.read_history(fingerprint.clone(), MAX_CRASHES).await;
        match history.verdict() {
            CrashVerdict::MayRun => break history,
            // There are enough marks for a dead letter, but some may be of replicas that are still at work.
            CrashVerdict::Undecided => sleep(VERDICT_WAIT).await,
            CrashVerdict::Dead(_) => {
                shared.crash_guard.clear_after_ack(history, delivery);
                // No other body may crash the daemon before this message has become a dead letter.
                shared.decoders.pause_until_ack(delivery);
                let error = format!(
                    "the daemon died {MAX_CRASHES} times while it read this message's body; \
                     give it more memory, or lower bounds.body"
                );
                let cause = FailureCause::new(DeathReason::Crashed, error);
                return fail_unread(shared, queue, message, cause);
            }
        }
    };
    let _decoders = shared.decoders.take_all().await;
    let mark = shared.crash_guard.mark_decoding(&history).await;
    let decoded = decode_on_a_thread(shared, queue, delivery).await;
    // The next body may kill the daemon, and that must not leave this body's mark behind.
    mark.clear().await;
    decoded
}

async fn decode_on_a_thread(
    shared: &Arc<Shared>,
    queue: usize,
    delivery: &Delivery,
) -> DecodedMessage {
    let (message, header_bytes) = (delivery.message(), delivery.header_bytes());
    let decoding = spawn_blocking({
        let (shared, message) = (shared.clone(), message.clone());
        move || decode(&shared, queue, &message, header_bytes)
    });
    // Only a bug makes decoding panic. The dead letter then gets the usual reason for a message that cannot be decoded.
    decoding.await.unwrap_or_else(|panic| {
        fail_unread(shared, queue, message, FailureCause::new(DeathReason::Template, panic))
    })
}

/// The type of a message, as far as its headers tell that without its body.
pub(super) fn type_without_body(
    shared: &Shared,
    queue: usize,
    message: &Message,
) -> Option<Arc<JobType>> {
    shared.type_named(decode::route_without_body(&shared.config(), &shared.queues[queue], message)?)
}

/// The result for a message that becomes a dead letter with its body unread.
fn fail_unread(
    shared: &Shared,
    queue: usize,
    message: &Message,
    cause: FailureCause,
) -> DecodedMessage {
    let job_type = type_without_body(shared, queue, message);
    DecodedMessage { config: shared.config(), job_type, decoded: Err(cause) }
}
