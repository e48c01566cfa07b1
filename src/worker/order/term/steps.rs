//! The sequencer's calls to Redis: what each step tells it, and what follows from its answer.

use std::collections::VecDeque;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{Job, MAX_TOGETHER, RETRY_PAUSE, Term, TermError, Untold};
use crate::broker::SequencerConsumers;
use crate::job::SequencerSource;
use crate::store::{Entry, Stepped, StoreError};
use crate::worker::order::hand::Ticket;

/// A step takes no further message once it has this many keys.
const MAX_KEYS: usize = 500;

impl Term<'_> {
    /// Tells Redis whatever is ready, unless a call is under way: places must be made in their order.
    pub(super) fn start_call(&mut self) {
        let Untold { entries, moves, lost, surveys } = &mut self.untold;
        if self.call.is_some() || entries.is_empty() && moves.is_empty() && !*surveys {
            return;
        }
        self.step.serial += 1;
        let mut step = self.step.clone();
        self.told = Untold {
            entries: VecDeque::new(),
            moves: moves.drain(..moves.len().min(4 * MAX_TOGETHER)).collect(),
            lost: std::mem::take(lost),
            surveys: std::mem::take(surveys),
        };
        let mut keys = 0;
        while step.entries.len() < MAX_TOGETHER
            && keys < MAX_KEYS
            && let Some(ticket) = entries.pop_front()
        {
            let Some(is_entering) = self.hand.is_entering(ticket) else { continue };
            let Job { source, arrival, is_new, .. } = &self.jobs[&ticket];
            keys += arrival.keys.len();
            self.told.entries.push_back(ticket);
            step.entries.push(Entry {
                place: ticket.0,
                source: *source,
                is_new: *is_new && is_entering,
                label: arrival.label.clone(),
                fingerprint: arrival.fingerprint.clone(),
                keys: arrival.keys.clone(),
            });
        }
        step.moves = self.told.moves.iter().map(|&(_, moved)| moved).collect();
        (step.lost, step.surveys) = (self.told.lost.clone(), self.told.surveys);
        let is_read =
            |&(_, uncounted): &(u64, usize)| uncounted == 0 && !self.hand.is_reading_through();
        step.has_read = self.unread.filter(is_read).map(|(unread, _)| unread);
        let post = self.post;
        let call = async move {
            let stepped = post.sequencing.step(post.lease(), &step).await;
            if stepped.is_err() {
                sleep(RETRY_PAUSE).await;
            }
            stepped
        };
        self.call = Some(call.boxed());
    }

    pub(super) fn hear(
        &mut self,
        stepped: Result<Stepped, StoreError>,
        sources: &SequencerConsumers,
    ) -> Result<(), TermError> {
        let (told, now) = (std::mem::take(&mut self.told), self.now());
        self.call = None;
        let stepped = match stepped {
            Ok(stepped) if stepped.is_deposed => return Err(TermError::Deposed),
            Ok(stepped) => stepped,
            // Another replica may reach Redis, and waits for us to go.
            Err(error) if self.answered_at.elapsed() >= self.post.lease() => {
                return Err(error.into());
            }
            Err(_) => {
                told.entries.into_iter().rev().for_each(|it| self.untold.entries.push_front(it));
                self.untold.moves.splice(..0, told.moves);
                return Ok(());
            }
        };
        self.answered_at = Instant::now();
        told.moves.into_iter().for_each(|(ticket, _)| self.ack(ticket));
        if std::mem::replace(&mut self.halts, stepped.halts) != stepped.halts {
            let has_answer = |&ticket: &Ticket| self.hand.is_entering(ticket) == Some(false);
            self.untold.entries.extend(self.hand.waiting(None).filter(has_answer));
        }
        for (ticket, standing) in told.entries.into_iter().zip(stepped.standings) {
            self.hand.stand(ticket, standing, now);
        }
        for job in &stepped.lost {
            warn!(
                queue = self.post.name(),
                job, "RabbitMQ no longer has this job's message, so its place is given up"
            );
        }
        if let Some(survey) = stepped.survey {
            self.post.show(&survey.summary);
            for (source, due) in SequencerSource::ALL.into_iter().zip(&survey.due) {
                let lost = self.hand.survey(source, due, now);
                self.untold.lost.extend(lost.into_iter().map(|place| (place, source)));
            }
        }
        self.untold.surveys |= stepped.has_more || !self.untold.lost.is_empty();
        if stepped.unread != self.unread.map(|(unread, _)| unread) {
            self.unread = stepped.unread.map(|unread| (unread, 2));
            for source in [SequencerSource::Waiting, SequencerSource::Parked] {
                self.count(sources, source, stepped.unread);
            }
        }
        Ok(())
    }
}
