//! The sequencer's calls to Redis: what each step tells it, and what follows from its answer.

use std::collections::VecDeque;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    MAX_TOGETHER, PendingUpdates, RETRY_PAUSE, SequencedMessage, Sequencer, SequencerError,
};
use crate::broker::SequencerConsumers;
use crate::job::SequencerSource;
use crate::store::{StepMessage, StepReply, StoreError};
use crate::worker::order::held_messages::Ticket;

/// A step takes no further message once it has this many keys.
const MAX_KEYS: usize = 500;

impl Sequencer<'_> {
    /// Tells Redis whatever is ready, unless a call is under way: places must be made in their order.
    pub(super) fn start_call(&mut self) {
        let PendingUpdates { entries, moves, lost, surveys } = &mut self.pending_updates;
        if self.call.is_some() || entries.is_empty() && moves.is_empty() && !*surveys {
            return;
        }
        self.step.serial += 1;
        let mut step = self.step.clone();
        self.updates_in_call = PendingUpdates {
            entries: VecDeque::new(),
            moves: moves.drain(..moves.len().min(4 * MAX_TOGETHER)).collect(),
            lost: std::mem::take(lost),
            surveys: std::mem::take(surveys),
        };
        let mut keys = 0;
        while step.messages.len() < MAX_TOGETHER
            && keys < MAX_KEYS
            && let Some(ticket) = entries.pop_front()
        {
            let Some(is_entering) = self.held.is_entering(ticket) else { continue };
            let SequencedMessage { source, summary, is_new, .. } = &self.jobs[&ticket];
            keys += summary.keys.len();
            self.updates_in_call.entries.push_back(ticket);
            step.messages.push(StepMessage {
                place: ticket.0,
                source: *source,
                is_new: *is_new && is_entering,
                label: summary.label.clone(),
                fingerprint: summary.fingerprint.clone(),
                keys: summary.keys.clone(),
            });
        }
        step.moves = self.updates_in_call.moves.iter().map(|&(_, moved)| moved).collect();
        (step.lost, step.wants_survey) =
            (self.updates_in_call.lost.clone(), self.updates_in_call.surveys);
        let is_read =
            |&(_, uncounted): &(u64, usize)| uncounted == 0 && !self.held.is_reading_through();
        step.has_read = self.unread.filter(is_read).map(|(unread, _)| unread);
        let context = self.context;
        let call = async move {
            let stepped = context.sequencing.step(context.lease(), &step).await;
            if stepped.is_err() {
                sleep(RETRY_PAUSE).await;
            }
            stepped
        };
        self.call = Some(call.boxed());
    }

    pub(super) fn on_step_answer(
        &mut self,
        stepped: Result<StepReply, StoreError>,
        sources: &SequencerConsumers,
    ) -> Result<(), SequencerError> {
        let (updates_in_call, now) = (std::mem::take(&mut self.updates_in_call), self.now());
        self.call = None;
        let stepped = match stepped {
            Ok(stepped) if stepped.is_deposed => return Err(SequencerError::Deposed),
            Ok(stepped) => stepped,
            // Another replica may reach Redis, and waits for us to go.
            Err(error) if self.answered_at.elapsed() >= self.context.lease() => {
                return Err(error.into());
            }
            Err(_) => {
                updates_in_call
                    .entries
                    .into_iter()
                    .rev()
                    .for_each(|it| self.pending_updates.entries.push_front(it));
                self.pending_updates.moves.splice(..0, updates_in_call.moves);
                return Ok(());
            }
        };
        self.answered_at = Instant::now();
        updates_in_call.moves.into_iter().for_each(|(ticket, _)| self.ack(ticket));
        if std::mem::replace(&mut self.halts, stepped.halts) != stepped.halts {
            let has_answer = |&ticket: &Ticket| self.held.is_entering(ticket) == Some(false);
            self.pending_updates.entries.extend(self.held.waiting(None).filter(has_answer));
        }
        for (ticket, standing) in updates_in_call.entries.into_iter().zip(stepped.statuses) {
            self.held.stand(ticket, standing, now);
        }
        for job in &stepped.lost {
            warn!(
                queue = self.context.name(),
                job, "RabbitMQ no longer has this job's message, so its place is given up"
            );
        }
        if let Some(survey) = stepped.survey {
            self.context.show(&survey.summary);
            for (source, due) in SequencerSource::ALL.into_iter().zip(&survey.due) {
                let lost = self.held.survey(source, due, now);
                self.pending_updates.lost.extend(lost.into_iter().map(|place| (place, source)));
            }
        }
        self.pending_updates.surveys |= stepped.has_more || !self.pending_updates.lost.is_empty();
        if stepped.unread != self.unread.map(|(unread, _)| unread) {
            self.unread = stepped.unread.map(|unread| (unread, 2));
            for source in [SequencerSource::Waiting, SequencerSource::Parked] {
                self.count(sources, source, stepped.unread);
            }
        }
        Ok(())
    }
}
