//! What `leasehold doctor` and a starting daemon ask of the broker. It changes no queue of a job's.

use std::time::Duration;

use lapin::options::ExchangeUnbindOptions;
use lapin::types::FieldTable;
use serde_json::{Map, Value, json};

use super::connect::{Connection, Connector, Transport};
use super::declaration::Declaration;
use super::error::{BrokerError, in_time};
use super::policies::Policies;
use super::probe;
use super::queue::Queue;
use super::topology::{arguments, declare, has_exchange, look_up, unlimited_deliveries};
use super::values::short;
use crate::config::{Config, QueueConfig};

/// An exchange of every vhost, for the other end of a binding.
const ANY_EXCHANGE: &str = "amq.direct";
/// No binding has this key.
const UNBOUND: &str = "leasehold: checking permissions";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Permission {
    Configure,
    Write,
    Read,
}

pub(crate) struct Inspector {
    connector: Connector,
    connection: Connection,
}

impl Inspector {
    pub async fn connect(config: &Config) -> Result<Self, BrokerError> {
        let connector = Connector::new(config.amqp.clone());
        Ok(Self { connection: connector.connect("checks", Transport::Relayed).await?, connector })
    }

    pub fn version(&self) -> Option<&str> {
        self.connection.relay.as_ref()?.version.get().map(String::as_str)
    }

    pub fn user(&self) -> String {
        self.connection.status().username()
    }

    pub fn vhost(&self) -> String {
        self.connection.status().vhost().to_string()
    }

    /// `None` if the config has no `management_url`.
    pub async fn policies(&self) -> Result<Option<Policies>, BrokerError> {
        Policies::read(&self.connector.config).await
    }

    pub async fn has_queue(&self, name: &str) -> Result<bool, BrokerError> {
        Ok(look_up(&self.connection, name).await?.is_some())
    }

    pub async fn has_exchange(&self, name: &str) -> Result<bool, BrokerError> {
        has_exchange(&self.connection, name).await
    }

    /// How a work queue and its dead letters were declared, or will be if they are missing.
    pub async fn declarations(
        &self,
        name: &str,
        config: &QueueConfig,
    ) -> Result<[Declaration; 2], BrokerError> {
        let queue = Queue::new(name, config);
        let mut work = Declaration::ours(queue.arguments());
        if self.has_queue(name).await? {
            work = queue.declaration(&self.connection).await?;
        }
        let mut dead = Declaration::ours(unlimited_deliveries());
        if self.has_queue(&queue.dead_name).await? {
            dead = queue.dead_declaration(&self.connection).await?;
        }
        Ok([work, dead])
    }

    /// Permissions go by name alone, and are checked first. So a request that can have no effect
    /// shows them: a declare with an invalid argument, or the removal of a binding that is not there.
    pub async fn is_allowed(
        &self,
        permission: Permission,
        name: &str,
    ) -> Result<bool, BrokerError> {
        let (tried, refusal) = match permission {
            Permission::Configure => {
                let invalid = arguments([("x-message-ttl", json!(UNBOUND))]);
                (declare(&self.connection, name, &invalid).await, "configure")
            }
            Permission::Write => (self.unbind(name, ANY_EXCHANGE).await, "write access"),
            // The broker checks for write access to the target first, so that must be one of ours.
            Permission::Read => (self.unbind(name, name).await, "read access"),
        };
        match tried {
            Err(error) if error.is_access_refused() => {
                Ok(permission != Permission::Configure && !error.to_string().contains(refusal))
            }
            Err(error) if error.objection().is_none() && !error.is_not_found() => Err(error),
            _ => Ok(true),
        }
    }

    /// Whether a queue of ours may be bound to the exchange.
    pub async fn may_bind(&self, queue: &str, exchange: &str) -> bool {
        !self.unbind(queue, exchange).await.is_err_and(|error| error.is_access_refused())
    }

    async fn unbind(&self, target: &str, source: &str) -> Result<(), BrokerError> {
        let (channel, options) =
            (self.connection.channel().await?, ExchangeUnbindOptions::default());
        let (target, source, key) = (short(target), short(source), short(UNBOUND));
        in_time(channel.exchange_unbind(target, source, key, options, FieldTable::default())).await
    }

    /// Whether it would take a message of `size` bytes. An alarm blocks the connection that asks,
    /// so this has another.
    pub async fn try_publishing(&self, size: usize) -> Result<(), BrokerError> {
        let connection = self.connector.connect("checks", Transport::Direct).await?;
        let tried = probe::try_publishing(&connection, size).await;
        connection.close().await;
        tried
    }

    /// How many more queues it lets us declare, up to `wanted`. They are named after `queue`.
    pub async fn room_for_queues(&self, queue: &str, wanted: usize) -> Result<usize, BrokerError> {
        let (mut declared, mut refusal) = (Vec::new(), None);
        while declared.len() < wanted && refusal.is_none() {
            let name = probe::like_a_delay_queue(queue);
            refusal = probe::declare_temporary(&self.connection, &name).await.err();
            declared.extend(refusal.is_none().then_some(name));
        }
        for name in &declared {
            probe::delete(&self.connection, name).await?;
        }
        refusal.filter(|error| !error.is_queue_limit()).map_or(Ok(declared.len()), Err)
    }

    /// What policies do, within `wait`, to a queue of this name. No queue may have it yet.
    pub async fn probe_policies(
        &self,
        name: &str,
        wait: Duration,
    ) -> Result<Map<String, Value>, BrokerError> {
        probe::effects(&self.connection, name, wait).await
    }

    pub async fn close(self) {
        self.connection.close().await;
    }
}
