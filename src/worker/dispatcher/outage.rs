//! When the jobs that have waited through an outage of Redis may go on.
//!
//! Redis has no receipt of a delivery that arrived during the outage. If the broker has meanwhile dropped
//! our connection, another replica may have run that message and forgotten it. So once Redis has the
//! receipts, the broker must answer before those jobs start.

use std::collections::HashMap;

use futures_util::future::join_all;

use super::state::{Dispatcher, RedisLink};
use crate::worker::event::Event;

impl Dispatcher {
    pub(super) fn check_redis(&mut self) {
        let Some(store) = &self.shared.store else { return };
        self.redis_link = match self.redis_link {
            _ if !store.is_up() => RedisLink::Down,
            RedisLink::Down => self.confirm_deliveries(),
            link => link,
        };
        self.admission.set_redis_up(self.redis_link == RedisLink::Up);
    }

    fn confirm_deliveries(&self) -> RedisLink {
        let with_receipts = self.jobs.values().filter(|job| job.received.receipt.is_some());
        let by_channel: HashMap<_, _> = with_receipts
            .map(|job| &job.received.delivery)
            .map(|delivery| (delivery.channel_serial(), delivery.confirm_current()))
            .collect();
        let Some(store) = self.shared.store.clone().filter(|_| !by_channel.is_empty()) else {
            return RedisLink::Up;
        };
        let events = self.events.clone();
        tokio::spawn(async move {
            let has_receipts = store.flush_receipts().await.is_ok();
            if has_receipts {
                // A job whose channel turns out to be closed is handed back as it is about to start.
                join_all(by_channel.into_values()).await;
            }
            let _ = events.send(Event::DeliveriesConfirmed { has_receipts });
        });
        RedisLink::Returning
    }

    pub(super) fn end_outage(&mut self, has_receipts: bool) {
        if self.redis_link == RedisLink::Returning {
            self.redis_link = if has_receipts { RedisLink::Up } else { RedisLink::Down };
            self.check_redis();
        }
    }
}
