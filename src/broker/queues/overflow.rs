//! The overflow queues of a work queue, in which backlogs are set aside.
//!
//! They are numbered from 0 and declared in that order, as they are needed. Their names are among those of the delay
//! queues, so the permissions and policies that an operator has written for those hold for these too. Each has an exchange
//! of its name that carries no messages. The exchanges show how many queues there are, even if one has been deleted.

use std::sync::atomic::{AtomicUsize, Ordering};

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;

use super::delays::delay_prefix;
use super::topology::{Arguments, count, declare_exchange, has_exchange};
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::job::MAX_OVERFLOW_QUEUES;

pub(crate) fn overflow_queue_name(queue: &str, number: usize) -> String {
    format!("{}overflow.{number}", delay_prefix(queue))
}

pub(crate) struct DeclaredOverflowQueues {
    queue: String,
    /// How many overflow queues are known to have existed, whichever process declared them.
    known: AtomicUsize,
}

impl DeclaredOverflowQueues {
    pub fn new(queue: &str) -> Self {
        Self { queue: queue.to_owned(), known: AtomicUsize::new(0) }
    }

    /// Looks for queues that other processes have declared, and returns how many there are in all.
    pub async fn find(&self, connection: &Connection) -> Result<usize, BrokerError> {
        // There is one spare beyond the queues that get jobs.
        for number in self.known()..=MAX_OVERFLOW_QUEUES {
            if !has_exchange(connection, &overflow_queue_name(&self.queue, number)).await? {
                break;
            }
            self.known.fetch_max(number + 1, Ordering::Relaxed);
        }
        Ok(self.known())
    }

    pub fn known(&self) -> usize {
        self.known.load(Ordering::Relaxed)
    }

    /// Lets other processes find a queue that has just been declared. No job may be sent to it before this.
    pub async fn announce(
        &self,
        connection: &Connection,
        number: usize,
    ) -> Result<(), BrokerError> {
        if number >= self.known() {
            let name = overflow_queue_name(&self.queue, number);
            let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
            declare_exchange(connection, &name, ExchangeKind::Direct, durable, &Arguments::new())
                .await?;
            self.known.fetch_max(number + 1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Counts the messages in the known queues, and with `find_unknown` in those of other processes too.
    pub async fn count(
        &self,
        connection: &Connection,
        find_unknown: bool,
    ) -> Result<u64, BrokerError> {
        let queues = if find_unknown { self.find(connection).await? } else { self.known() };
        let mut ready = 0;
        for number in 0..queues {
            let name = overflow_queue_name(&self.queue, number);
            ready += u64::from(count(connection, &name).await?.ready);
        }
        Ok(ready)
    }
}
