//! How the sequencer takes in a delivery, and finds the place of its job.

use std::collections::HashMap;
use std::time::Duration;

use super::{SequencedMessage, Sequencer, SequencerError, outbox_of};
use crate::broker::Delivery;
use crate::job::{Place, SequencerSource};
use crate::store::UnsentPlace;
use crate::worker::order::context::SequencerContext;
use crate::worker::order::held_messages::{MessageId, NO_PLACE, Time};
use crate::worker::order::message_summary::{self, MessageSummary};
use crate::worker::prepare::decoding::{DecodedMessage, decode_any_body};

/// How long a waiting job of the producers' queue is held unacked, before it is moved to the waiting queue.
const MAX_HOLD: Duration = Duration::from_secs(30);
/// A waiting job that has been delivered this often is moved at the next tick, as its delivery limit is
/// near.
const MAX_DELIVERIES_TO_HOLD: u32 = 3;

/// The places whose messages earlier sequencers left unacked, and which the broker is therefore to deliver again.
pub(super) struct AwaitedPlaces {
    /// Equal messages share a fingerprint. Each list has its earliest place last.
    by_fingerprint: HashMap<String, Vec<UnsentPlace>>,
}

impl AwaitedPlaces {
    pub fn new(mut unsent: Vec<UnsentPlace>) -> Self {
        unsent.sort_unstable_by_key(|unsent| unsent.place);
        let mut by_fingerprint = HashMap::<_, Vec<_>>::new();
        for unsent in unsent.into_iter().rev() {
            by_fingerprint.entry(unsent.fingerprint.clone()).or_default().push(unsent);
        }
        Self { by_fingerprint }
    }

    fn take_earliest(&mut self, fingerprint: &str) -> Option<UnsentPlace> {
        self.by_fingerprint.get_mut(fingerprint)?.pop()
    }

    /// Drops the lineages of the places that have this fingerprint, and returns the places that still had one.
    fn forget_lineages(&mut self, fingerprint: &str) -> Vec<Place> {
        let places = self.by_fingerprint.get_mut(fingerprint).into_iter().flatten();
        places.filter_map(|unsent| unsent.lineage_id.take().map(|_| unsent.place)).collect()
    }
}

/// The place that a message is found to have.
struct FoundPlace {
    place: Place,
    /// Redis is to create the place if it is missing.
    is_new: bool,
    /// The id of the lineage with which an earlier sequencer held the message in this place.
    lineage_id: Option<String>,
}

impl Sequencer<'_> {
    pub(super) async fn receive(
        &mut self,
        source: SequencerSource,
        mut delivery: Delivery,
    ) -> Result<(), SequencerError> {
        let SequencerContext { shared, queue, .. } = self.context;
        self.context.windows.lock().note_body(delivery.message().body.len());
        let decoded = decode_any_body(shared, *queue, &mut delivery).await;
        let summary = message_summary::read(&delivery, &decoded);
        let mut leaves_at = Time::MAX;
        let FoundPlace { place, is_new, lineage_id } = match (source, &summary) {
            // A message has no summary if it is no job, or is not due yet.
            (SequencerSource::Queue, None) => {
                self.return_without_place(delivery, decoded);
                return Ok(());
            }
            // A replica has set this job aside before the queue had a sequencer. It gets its place from the queue's back.
            (SequencerSource::Overflow(_), _) if delivery.message().own_headers.place.is_none() => {
                self.return_without_place(delivery, decoded);
                return Ok(());
            }
            // A debounced job is numbered first. With a place, it would hold back the later jobs that are
            // to supersede it.
            (SequencerSource::Queue, Some(MessageSummary { key_to_number: Some(key), .. })) => {
                self.debounce.spawn(shared, *queue, key.clone(), delivery, decoded);
                return Ok(());
            }
            (SequencerSource::Queue, Some(summary)) => {
                self.context.warn_of_priority(&delivery);
                if let Some(time) = summary.expires {
                    delivery.set_expiry(time);
                }
                leaves_at = self.now() + self.longest_hold(&delivery);
                self.find_place(summary, delivery.is_redelivered())
            }
            // A waiting or parked message names its place. Redis has dropped that if it is of an earlier epoch.
            // Redis is never asked about `NO_PLACE`, so its `is_new` does not matter.
            _ => {
                let place = delivery.message().own_headers.place.unwrap_or(NO_PLACE);
                FoundPlace { place, is_new: place <= self.last_dropped_place, lineage_id: None }
            }
        };
        let mut receipt = summary.as_ref().and_then(|_| {
            message_summary::open_receipt(shared, &decoded, &delivery, lineage_id.clone())
        });
        let matched = match &mut receipt {
            Some(receipt) => {
                message_summary::match_redelivery(shared, receipt, &mut delivery).await
            }
            None => Ok(()),
        };
        // A message that does not continue the lineage of its own place may be the message of another awaited place, or
        // `match_redelivery` may have given it that one's lineage. An equal message must not continue that lineage
        // later, or only one of the two would run. So the next step has Redis forget those lineages too.
        let summary = summary.unwrap_or_default();
        let mut places_losing_lineage = Vec::new();
        if source == SequencerSource::Queue && lineage_id.as_ref() != Some(&delivery.lineage().id) {
            places_losing_lineage = self.awaited_places.forget_lineages(&summary.fingerprint);
        }

        // The message is kept even if the match has failed. If it were dropped before the connection closes, later
        // messages would pass it.
        self.last_message_serial += 1;
        let id = MessageId { place, serial: self.last_message_serial };
        let keys = summary.keys.clone();
        let message = SequencedMessage {
            delivery: delivery.into(),
            source,
            summary,
            places_losing_lineage,
            decoded: Some(decoded.into()),
            is_new,
            local_watchers: None,
            has_come_back: false,
            receipt: receipt.filter(|_| matched.is_ok()),
            may_be_sent_twice: false,
        };
        self.messages.insert(id, message);
        if place == NO_PLACE {
            self.outboxes[outbox_of(None)].ids.push_back(id);
        } else {
            self.held.insert(id, source, keys, leaves_at);
            self.pending_updates.status_requests.push_back(id);
        }
        Ok(matched?)
    }

    fn return_without_place(&self, delivery: Delivery, decoded: DecodedMessage) {
        let (shared, queue) = (self.context.shared.clone(), self.context.queue);
        tokio::spawn(message_summary::settle_without_place(shared, queue, delivery, decoded));
    }

    fn longest_hold(&self, delivery: &Delivery) -> Duration {
        if delivery.earlier_deliveries() >= MAX_DELIVERIES_TO_HOLD {
            return Duration::ZERO;
        }
        // The hold ends well before the broker's timeout for an ack.
        MAX_HOLD.min(*self.context.shared.config().amqp.ack_timeout / 4)
    }

    /// Finds the place of a message from the producers' queue. A redelivery gets the place that it had.
    fn find_place(&mut self, summary: &MessageSummary, is_redelivered: bool) -> FoundPlace {
        if summary.keys.is_empty() || !self.is_ordered {
            return FoundPlace { place: NO_PLACE, is_new: false, lineage_id: None };
        }
        if self.held.expects_redeliveries() {
            if let Some(UnsentPlace { place, lineage_id, .. }) =
                self.awaited_places.take_earliest(&summary.fingerprint)
            {
                return FoundPlace { place, is_new: false, lineage_id };
            }
            if !is_redelivered {
                self.held.stop_expecting_redeliveries(self.now());
            }
        }
        self.step.last += 1;
        FoundPlace { place: self.step.last, is_new: true, lineage_id: None }
    }
}
