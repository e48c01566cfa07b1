//! Decoding a delivery, so that its body neither holds up the daemon nor keeps killing it.

use std::sync::Arc;

use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::guard::{CRASHES_TO_CONVICT, VERDICT_WAIT, Verdict};
use super::shared::Shared;
use crate::broker::{Delivery, DeliveryPurpose};
use crate::config::Config;
use crate::decode::{self, Decoded, QUICK_BODY};
use crate::job::{DeathCause, DeathReason, Message, digest};

/// What a message is under one config.
pub(super) struct Identified {
    pub config: Arc<Config>,
    pub job_type: Option<usize>,
    /// Its id and keys, or why it cannot run.
    pub decoded: Result<Decoded, DeathCause>,
}

/// What a delivery's body counts for in `bounds.held`: its size once it is inflated.
pub(super) async fn held_size(shared: &Shared, delivery: &Delivery) -> usize {
    let (message, sent_size) = (delivery.message(), delivery.message().body.len());
    let will_be_inflated = delivery.purpose() == DeliveryPurpose::Run && !delivery.must_be_copied();
    if message.compression().is_none() || !will_be_inflated {
        return sent_size;
    }
    if sent_size < QUICK_BODY
        && let size @ ..QUICK_BODY = message.inflated_size(QUICK_BODY)
    {
        return size;
    }
    let (message, bound) = (message.clone(), shared.config().bounds.body.0);
    spawn_blocking(move || message.inflated_size(bound)).await.unwrap_or(bound)
}

fn identify(shared: &Shared, queue: usize, message: &Message, header_bytes: usize) -> Identified {
    let config = shared.config();
    let (name, decoded) = decode::identify(&config, &shared.queues[queue], message, header_bytes);
    Identified { job_type: name.and_then(|name| shared.type_named(name)), decoded, config }
}

/// Only for a body that is not slow to decode.
pub(super) fn decode_now(shared: &Shared, queue: usize, delivery: &Delivery) -> Identified {
    identify(shared, queue, delivery.message(), delivery.header_bytes())
}

/// For any body. One that is slow to decode can also take more memory than the daemon may have, so
/// if it has been redelivered, the crash-loop guard is asked first.
pub(super) async fn decode_guarded(
    shared: &Arc<Shared>,
    queue: usize,
    delivery: &mut Delivery,
) -> Identified {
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
    let suspicion = loop {
        let suspicion = shared.guard.assess(fingerprint.clone(), CRASHES_TO_CONVICT).await;
        match suspicion.verdict() {
            Verdict::MayRun => break suspicion,
            Verdict::Undecided => sleep(VERDICT_WAIT).await,
            Verdict::Convicted(_) => {
                shared.guard.clear_after_ack(suspicion, delivery);
                shared.decoders.hold_until_ack(delivery);
                let error = format!(
                    "the daemon died {CRASHES_TO_CONVICT} times while it read this message's body; \
                     give it more memory, or lower bounds.body"
                );
                return unread(
                    shared,
                    queue,
                    message,
                    DeathCause::new(DeathReason::Crashed, error),
                );
            }
        }
    };
    let _decoders = shared.decoders.take_all().await;
    let mark = shared.guard.mark_decoding(&suspicion).await;
    let identified = decode_on_a_thread(shared, queue, delivery).await;
    // The next body may kill the daemon, and must not leave this one's mark behind.
    mark.clear().await;
    identified
}

async fn decode_on_a_thread(shared: &Arc<Shared>, queue: usize, delivery: &Delivery) -> Identified {
    let (message, header_bytes) = (delivery.message(), delivery.header_bytes());
    let decoding = spawn_blocking({
        let (shared, message) = (shared.clone(), message.clone());
        move || identify(&shared, queue, &message, header_bytes)
    });
    let failed =
        |cause| unread(shared, queue, message, DeathCause::new(DeathReason::Template, cause));
    decoding.await.unwrap_or_else(failed)
}

/// A message that dies with its body unread.
fn unread(shared: &Shared, queue: usize, message: &Message, death: DeathCause) -> Identified {
    let config = shared.config();
    let name = decode::route_without_body(&config, &shared.queues[queue], message);
    let job_type = name.and_then(|name| shared.type_named(name));
    Identified { config, job_type, decoded: Err(death) }
}
