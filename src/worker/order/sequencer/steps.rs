//! The sequencer's calls to Redis, which are its *steps*: what each tells Redis, and what follows from the
//! reply.
//!
//! The sequencer reads several *sources*: the producers' queue, queues of jobs that wait long for their turn, and
//! one of parked jobs. A step asks for the *status* of messages, which says whether their places have their turn.
//! It reports *moves*, which are messages whose copies the broker has confirmed in another queue, and the *lost*
//! places, whose messages are not in their source. It may ask for a *survey*, which lists for each source some
//! places that have their turn and are not forwarded yet.

use std::collections::VecDeque;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    MAX_MESSAGES_PER_CALL, PendingUpdates, RETRY_PAUSE, Reread, SequencedMessage, Sequencer,
    SequencerError,
};
use crate::broker::SequencerConsumers;
use crate::job::SequencerSource;
use crate::store::{PlaceStatus, StepMessage, StepReply, StoreError};
use crate::worker::order::held_messages::MessageId;

/// A step takes no further message once it has this many keys.
const MAX_KEYS: usize = 500;
const MAX_MOVES: usize = 4 * MAX_MESSAGES_PER_CALL;
const MOVES_TO_GATHER: usize = 128;

impl Sequencer<'_> {
    /// Starts a step with the pending updates. Only one is under way at a time, as places must be created
    /// in their order.
    pub(super) fn start_call(&mut self) {
        let PendingUpdates { status_requests, moves, lost, wants_survey } =
            &mut self.pending_updates;
        // While a series has many jobs to go on with, its moves are gathered, as a step for each would cost Redis more
        // than the jobs do.
        let has_enough_moves = moves.len() > self.series.jobs_ahead_of_turn().min(MOVES_TO_GATHER);
        if self.call.is_some() || status_requests.is_empty() && !has_enough_moves && !*wants_survey
        {
            return;
        }
        self.step.serial += 1;
        let mut step = self.step.clone();
        self.updates_in_call = PendingUpdates {
            status_requests: VecDeque::new(),
            moves: moves.drain(..moves.len().min(MAX_MOVES)).collect(),
            lost: std::mem::take(lost),
            wants_survey: std::mem::take(wants_survey),
        };
        let mut keys = 0;
        while step.messages.len() < MAX_MESSAGES_PER_CALL
            && keys < MAX_KEYS
            && let Some(id) = status_requests.pop_front()
        {
            // This is `None` if the message is leaving or gone, and false if Redis has given its status before.
            let Some(awaits_status) = self.held.awaits_status(id) else { continue };
            let SequencedMessage {
                delivery, source, summary, is_new, places_losing_lineage, ..
            } = &self.messages[&id];
            keys += summary.keys.len();
            self.updates_in_call.status_requests.push_back(id);
            step.messages.push(StepMessage {
                place: id.place,
                source: *source,
                // Redis creates a missing place only if this is set.
                is_new: *is_new && awaits_status,
                label: summary.label.clone(),
                fingerprint: summary.fingerprint.clone(),
                lineage_id: delivery.lineage().id.clone(),
                outdated_places: places_losing_lineage.clone(),
                keys: summary.keys.clone(),
            });
        }
        step.moves = self.updates_in_call.moves.iter().map(|&(_, moved)| moved).collect();
        step.lost = self.updates_in_call.lost.clone();
        step.wants_survey = self.updates_in_call.wants_survey;
        // Once a source's messages are counted, a rotation reads that many of them.
        let is_over = |reread: &&Reread| reread.uncounted_sources == 0 && !self.held.is_rotating();
        step.finished_reread_id = self.reread.as_ref().filter(is_over).map(|reread| reread.id);
        let context = self.context;
        let call = async move {
            let reply = context.sequencing.step(context.lease(), &step).await;
            if reply.is_err() {
                sleep(RETRY_PAUSE).await;
            }
            reply
        };
        self.call = Some(call.boxed());
    }

    pub(super) fn on_step_answer(
        &mut self,
        reply: Result<StepReply, StoreError>,
        consumers: &SequencerConsumers,
    ) -> Result<(), SequencerError> {
        let (updates_in_call, now) = (std::mem::take(&mut self.updates_in_call), self.now());
        self.call = None;
        let reply = match reply {
            // The term is over, and the step has done nothing.
            Ok(reply) if reply.is_deposed => return Err(SequencerError::Deposed),
            Ok(reply) => reply,
            // Another replica may be able to reach Redis, and cannot take over until this one stops
            // consuming.
            Err(error) if self.answered_at.elapsed() >= self.context.lease() => {
                return Err(error.into());
            }
            // The status requests and moves are sent again. Lost places are not, as a later survey finds them anew.
            Err(_) => {
                updates_in_call
                    .status_requests
                    .into_iter()
                    .rev()
                    .for_each(|id| self.pending_updates.status_requests.push_front(id));
                self.pending_updates.moves.splice(..0, updates_in_call.moves);
                return Ok(());
            }
        };
        self.answered_at = Instant::now();
        updates_in_call.moves.into_iter().for_each(|(id, _)| self.ack(id));
        // After a halt has begun or ended, Redis is asked again about all waiting messages.
        if std::mem::replace(&mut self.halts_version, reply.halts) != reply.halts {
            let has_answer = |&id: &MessageId| self.held.awaits_status(id) == Some(false);
            self.pending_updates.status_requests.extend(self.held.waiting(None).filter(has_answer));
        }
        let statuses = reply.statuses.into_iter().zip(reply.predecessors);
        for (id, (status, predecessors)) in
            updates_in_call.status_requests.into_iter().zip(statuses)
        {
            // A message that is leaving is no candidate any more.
            if let Some(SequencedMessage { summary, .. }) = self.messages.get(&id)
                && summary.may_join_series
                && matches!(status, PlaceStatus::Waiting { .. })
                && self.held.awaits_status(id).is_some()
            {
                self.series.note_waiting(id.place, id, predecessors, summary.inflated_bytes);
            }
            self.held.on_status(id, status, now);
        }
        for job in &reply.lost {
            warn!(
                queue = self.context.name(),
                job, "RabbitMQ no longer has this job's message, so its place is given up"
            );
        }
        if let Some(survey) = reply.survey {
            self.context.update_metrics(&survey.summary);
            // If an overflow queue has been deleted for good, its places are found lost once it is declared again.
            survey
                .due_in_overflow
                .iter()
                .for_each(|&(number, _)| self.held.overflow.want(number.saturating_add(1)));
            for source in self.held.sources() {
                let lost = self.held.on_survey(source, &survey.due_in(source), now);
                self.pending_updates.lost.extend(lost.into_iter().map(|place| (place, source)));
            }
        }
        // `has_more` says that another step may give more places their turn.
        self.pending_updates.wants_survey |=
            reply.has_more || !self.pending_updates.lost.is_empty();
        if reply.wanted_reread_id != self.reread.as_ref().map(|reread| reread.id) {
            let sources = self.held.sources().filter(|&source| source != SequencerSource::Queue);
            let uncounted_sources = sources.clone().count();
            self.reread = reply.wanted_reread_id.map(|id| Reread { id, uncounted_sources });
            for source in sources {
                self.count_messages(consumers, source, reply.wanted_reread_id);
            }
        }
        Ok(())
    }
}
