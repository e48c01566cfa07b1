//! The questions that `leasehold doctor` and a starting replica ask of the broker. None of them
//! changes a queue that holds jobs.

use std::time::Duration;

use lapin::options::ExchangeUnbindOptions;
use lapin::types::FieldTable;
use serde_json::{Map, Value, json};

use super::policies::Policies;
use super::probe::{self, ProbeQueue};
use crate::broker::connection::connect::{Connection, Connector, Transport};
use crate::broker::error::{BrokerError, with_timeout};
use crate::broker::message::values::short_string;
use crate::broker::queues::declaration::Declaration;
use crate::broker::queues::topology::{
    arguments, declare, declare_temporary, delete_queue, has_exchange, look_up,
    unlimited_delivery_arguments,
};
use crate::broker::queues::work_queue::WorkQueue;
use crate::config::{Config, QueueConfig};

/// Every vhost has this exchange, so it can serve as the other end of a binding.
const ANY_EXCHANGE: &str = "amq.direct";
/// No binding has this key.
const UNUSED_ROUTING_KEY: &str = "leasehold: checking permissions";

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
        // Only a filtered connection knows the broker's version.
        Ok(Self { connection: connector.connect("checks", Transport::Filtered).await?, connector })
    }

    pub fn version(&self) -> Option<&str> {
        self.connection.broker_version()
    }

    pub fn user(&self) -> String {
        self.connection.status().username()
    }

    pub fn vhost(&self) -> String {
        self.connection.status().vhost().to_string()
    }

    /// Fetches the policies. The result is `None` if the config has no `management_url`.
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
        let queue = WorkQueue::new(name, config);
        let mut work = Declaration::ours(queue.arguments());
        if self.has_queue(name).await? {
            work = queue.declaration(&self.connection).await?;
        }
        let mut dead = Declaration::ours(unlimited_delivery_arguments());
        if self.has_queue(&queue.dead_queue_name).await? {
            dead = queue.dead_declaration(&self.connection).await?;
        }
        Ok([work, dead])
    }

    /// Whether our user has the permission on a queue or exchange of this name.
    ///
    /// Permissions go by name alone, and are checked first. So a request that can have no effect
    /// shows them: a declare with an invalid argument, or the removal of a binding that is not
    /// there.
    pub async fn is_allowed(
        &self,
        permission: Permission,
        name: &str,
    ) -> Result<bool, BrokerError> {
        let (tried, refusal) = match permission {
            Permission::Configure => {
                // Any text is invalid here, as the argument takes a number.
                let invalid = arguments([("x-message-ttl", json!(UNUSED_ROUTING_KEY))]);
                (declare(&self.connection, name, &invalid).await, "configure")
            }
            Permission::Write => (self.unbind(name, ANY_EXCHANGE).await, "write access"),
            // An unbind needs write access to its target and read access to its source, and write is checked first.
            // So `name` is the target too, as leasehold needs to write to its own names anyway.
            Permission::Read => (self.unbind(name, name).await, "read access"),
        };
        match tried {
            Err(error) if error.is_access_refused() => {
                // An unbind needs two permissions, so its refusal counts only if it names the one in question.
                Ok(permission != Permission::Configure && !error.to_string().contains(refusal))
            }
            Err(error) if error.precondition_failure().is_none() && !error.is_not_found() => {
                Err(error)
            }
            _ => Ok(true),
        }
    }

    /// Whether a queue of ours may be bound to the exchange.
    pub async fn may_bind(&self, queue: &str, exchange: &str) -> bool {
        !self.unbind(queue, exchange).await.is_err_and(|error| error.is_access_refused())
    }

    async fn unbind(&self, target: &str, source: &str) -> Result<(), BrokerError> {
        let channel = self.connection.channel().await?;
        let options = ExchangeUnbindOptions::default();
        let (target, source, key) =
            (short_string(target), short_string(source), short_string(UNUSED_ROUTING_KEY));
        with_timeout(channel.exchange_unbind(target, source, key, options, FieldTable::default()))
            .await
    }

    /// Fails unless the broker would take a message of `size` bytes. An alarm blocks the connection
    /// that tries, so this opens another.
    pub async fn try_publishing(&self, size: usize) -> Result<(), BrokerError> {
        let connection = self.connector.connect("checks", Transport::Direct).await?;
        let tried = probe::try_publishing(&connection, size).await;
        connection.close().await;
        tried
    }

    /// How many more queues the broker lets us declare, up to `wanted`. The trial queues are named
    /// after `queue`.
    pub async fn room_for_queues(&self, queue: &str, wanted: usize) -> Result<usize, BrokerError> {
        let mut declared = Vec::new();
        let mut refusal = None;
        while declared.len() < wanted && refusal.is_none() {
            let name = probe::delay_queue_probe_name(queue);
            match declare_temporary(&self.connection, &name).await {
                Ok(()) => declared.push(name),
                Err(error) => refusal = Some(error),
            }
        }
        for name in &declared {
            delete_queue(&self.connection, name).await?;
        }
        match refusal {
            Some(error) if !error.is_queue_limit() => Err(error),
            _ => Ok(declared.len()),
        }
    }

    /// Finds out what policies do, within `wait`, to a queue of this name, which must not exist yet.
    /// It declares that queue and deletes it again. The result has the policy keys that took effect,
    /// with `null` for a value that cannot be measured.
    pub async fn probe_policies(
        &self,
        name: &str,
        wait: Duration,
    ) -> Result<Map<String, Value>, BrokerError> {
        let probe = ProbeQueue::declare(&self.connection, name, wait).await?;
        let effects = probe.effects(wait).await;
        delete_queue(&self.connection, name).await.and(effects)
    }

    pub async fn close(self) {
        self.connection.close().await;
    }
}
