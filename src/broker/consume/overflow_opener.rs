//! Opening consumers of a queue's overflow queues, on the connection that consumes the queue itself.

use std::sync::Arc;

use super::consumer::Consumer;
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::broker::queues::work_queue::WorkQueue;

#[derive(Clone)]
pub(crate) struct OverflowOpener {
    connection: Arc<Connection>,
    queue: Arc<WorkQueue>,
}

impl OverflowOpener {
    pub fn beside(consumer: &Consumer) -> Self {
        Self { connection: consumer.connection.clone(), queue: consumer.queue.clone() }
    }

    /// Asks the broker how many overflow queues there are. The broker logs an error each time.
    pub async fn find(&self) -> Result<usize, BrokerError> {
        self.queue.overflow.find(&self.connection).await
    }

    /// How many overflow queues this process knows of.
    pub fn known(&self) -> usize {
        self.queue.overflow.known()
    }

    /// Declares an overflow queue if it is missing, and returns a consumer of it that has no window yet.
    pub async fn open(&self, number: usize) -> Result<Consumer, BrokerError> {
        let overflow_queue = Arc::new(self.queue.overflow_queue(number));
        let consumer = Consumer::on_connection(self.connection.clone(), &overflow_queue).await?;
        self.queue.overflow.announce(&self.connection, number).await?;
        Ok(consumer)
    }
}
