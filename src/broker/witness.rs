//! The exchanges that make up the witness.
//!
//! Each exchange records one *fact* about a queue, merely by existing; the worker chooses the
//! facts, such as the token of a recent commit. Nothing is published to them. Exchanges suit this because
//! they are durable, are known on every node, and no policy or limit on queues touches them.

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, ExchangeDeleteOptions};

use super::connection::connect::Connection;
use super::error::{BrokerError, with_timeout};
use super::message::values::short_string;
use super::queues::topology::{Arguments, declare_exchange, has_exchange};
use super::queues::work_queue::dead_queue_name;

/// The witness has a connection of its own, as an alarm blocks a connection that publishes.
pub(crate) struct WitnessExchanges(pub(super) Connection);

/// The name begins like that of the dead letters, for which the user has permissions already.
fn exchange_name(queue: &str, fact: &str) -> String {
    format!("{}.witness.{fact}", dead_queue_name(queue))
}

impl WitnessExchanges {
    pub fn is_connected(&self) -> bool {
        self.0.status().connected()
    }

    pub async fn has(&self, queue: &str, fact: &str) -> Result<bool, BrokerError> {
        has_exchange(&self.0, &exchange_name(queue, fact)).await
    }

    pub async fn add(&self, queue: &str, fact: &str) -> Result<(), BrokerError> {
        let options =
            ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
        let name = exchange_name(queue, fact);
        declare_exchange(&self.0, &name, ExchangeKind::Fanout, options, &Arguments::new()).await
    }

    pub async fn remove(&self, queue: &str, fact: &str) -> Result<(), BrokerError> {
        let channel = self.0.channel().await?;
        let name = short_string(&exchange_name(queue, fact));
        with_timeout(channel.exchange_delete(name, ExchangeDeleteOptions::default())).await
    }

    pub async fn close(self) {
        self.0.close().await;
    }
}
