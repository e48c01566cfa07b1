//! Jobs that have ended, and wait until Redis's replicas have what their fate rests on.

use futures_util::future::pending;

use super::state::{AckTurn, Dispatcher};
use crate::admission::JobId;
use crate::store::{Durability, Replication};
use crate::worker::fate::Fate;
use crate::worker::received::Received;

pub(super) struct Unconfirmed {
    pub job: JobId,
    pub received: Received,
    pub fate: Fate,
    pub turn: Option<AckTurn>,
}

/// Resolves when more may be confirmed. Cancel safe.
pub(super) async fn next_change(durability: Option<&mut tokio::sync::watch::Receiver<Durability>>) {
    match durability {
        Some(durability) => drop(durability.changed().await),
        None => pending().await,
    }
}

impl Dispatcher {
    /// Settles the jobs that need wait no longer, in the order in which they ended.
    pub(super) fn settle_confirmed(&mut self) {
        while let Some(replication) = self.replication_of_oldest() {
            if replication == Replication::Pending {
                return;
            }
            let Some(Unconfirmed { job, mut received, mut fate, turn }) =
                self.unconfirmed.pop_front()
            else {
                return;
            };
            if replication == Replication::Undone {
                received.has_freed_place = false;
                // What a job with a database has done stands whatever Redis has kept. Any other
                // job runs again, or is found done.
                if received.database(&self.shared).is_none() {
                    fate = Fate::Requeued;
                }
            }
            self.settle_now(job, received, fate, turn);
        }
    }

    fn replication_of_oldest(&mut self) -> Option<Replication> {
        let received = &self.unconfirmed.front()?.received;
        let (position, can_be_acked) = (received.position?, received.delivery.is_current());
        let (store, durability) = self.shared.store.as_ref().zip(self.durability.as_mut())?;
        let durability = durability.borrow_and_update();
        let replication = durability.replication(position);
        if replication == Replication::Pending {
            // While most deliveries have yet to run, the window has work enough for the wait.
            store.want_confirmation(self.unconfirmed.len() >= self.jobs.len());
        }
        Some(if !can_be_acked || self.shared.witness.allows_acks(&durability) {
            replication
        } else {
            Replication::Pending
        })
    }

    /// While Redis is not available these jobs must not keep those that do not need it out of the window.
    pub(super) fn set_unconfirmed_aside(&mut self) {
        if self.shared.store.as_ref().is_some_and(|store| !store.is_up()) {
            self.unconfirmed.iter().for_each(|it| self.admission.set_aside(it.job));
        }
    }
}
