//! Telling admission which jobs can start at all, going by their handler, their database and Redis.
//!
//! The end of an outage of Redis needs care. Redis has no receipt of a delivery that arrived during the
//! outage. If the broker has meanwhile dropped our connection, another replica may have run that message and
//! forgotten it. So Redis must get the receipts, and the broker must then answer, before those jobs start.

use std::collections::HashMap;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::state::{Dispatcher, RedisStatus};
use crate::store::Store;
use crate::worker::event::ReplicaEvent;

impl Dispatcher {
    pub(super) fn update_startable_job_types(&mut self) {
        let (mut awaits_witness, mut is_data_lost) = (false, false);
        // `durability` is what is known of Redis's data. In each epoch, Redis must be compared with the
        // witness before jobs use it.
        if let Some(durability) = &self.durability {
            let durability = durability.borrow();
            awaits_witness = !self.shared.witness.has_checked(&durability);
            is_data_lost = durability.is_lost();
        }
        for job_type in &self.shared.types {
            // A handler that is down gets a call now and then, as only a call can show that it is back.
            let has_handler =
                job_type.handler.is_up() || job_type.handler.ready().now_or_never().is_some();
            // No job starts while its database is down. This replica also stops a whole job type once its handler has
            // called the SQL function `leasehold.commit` outside a transaction, as a retry would repeat its writes.
            let has_database =
                job_type.database().is_none_or(|session| session.allows_start(&job_type.name));
            // `needs_state` says that the type's keys may have state in Redis.
            let lacks_data =
                awaits_witness && job_type.uses_redis || is_data_lost && job_type.needs_state;
            self.admission
                .set_handler_up(job_type.index, has_handler && has_database && !lacks_data);
        }
    }

    pub(super) fn update_redis_status(&mut self) {
        let Some(store) = &self.shared.store else { return };
        self.redis_status = match self.redis_status {
            _ if !store.is_up() => RedisStatus::Down,
            RedisStatus::Down => self.confirm_deliveries(store),
            unchanged => unchanged,
        };
        self.admission.set_redis_up(self.redis_status == RedisStatus::Up);
    }

    /// Begins the check after an outage, which ends in `end_outage`. One delivery speaks for its whole channel.
    fn confirm_deliveries(&self, store: &Store) -> RedisStatus {
        let with_receipts = self.jobs.values().filter(|job| job.receipt.is_some());
        let by_channel: HashMap<_, _> = with_receipts
            // Each future asks the broker whether its channel is open, but only when it is first polled.
            .map(|job| (job.delivery.channel_serial(), job.delivery.confirm_can_be_acked()))
            .collect();
        if by_channel.is_empty() {
            return RedisStatus::Up;
        }
        // Redis counts as down for admission while it is `Returning`, which lasts until this task reports.
        let (store, events) = (store.clone(), self.events.clone());
        tokio::spawn(async move {
            let has_receipts = store.flush_receipts().await.is_ok();
            if has_receipts {
                // A job whose channel turns out to be closed is handed back as it is about to start.
                join_all(by_channel.into_values()).await;
            }
            events.send(ReplicaEvent::DeliveriesConfirmed { has_receipts });
        });
        RedisStatus::Returning
    }

    pub(super) fn end_outage(&mut self, has_receipts: bool) {
        if self.redis_status == RedisStatus::Returning {
            self.redis_status = if has_receipts { RedisStatus::Up } else { RedisStatus::Down };
            self.update_redis_status();
        }
    }
}
