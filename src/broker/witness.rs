//! The exchanges that make up a witness; `worker/witness.rs` says what they are for.
//!
//! An exchange is durable, is known on every node, and no policy or limit on queues touches it. Nothing
//! is published to these: only their names count.

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, ExchangeDeleteOptions};

use super::connect::Connection;
use super::error::{BrokerError, in_time};
use super::queue::dead_name;
use super::topology::{Arguments, declare_exchange, has_exchange};
use super::values::short;

/// A connection of its own, as an alarm blocks the one that publishes.
pub(crate) struct WitnessExchanges(pub(super) Connection);

/// The name is among those of the dead letters, for which the user has permissions already.
fn exchange_name(queue: &str, fact: &str) -> String {
    format!("{}.witness.{fact}", dead_name(queue))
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
        let (channel, name) = (self.0.channel().await?, short(&exchange_name(queue, fact)));
        in_time(channel.exchange_delete(name, ExchangeDeleteOptions::default())).await
    }

    pub async fn close(self) {
        self.0.close().await;
    }
}
