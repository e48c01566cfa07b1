//! Publishing with confirms.
//!
//! The client library pins a returned message on whichever confirm comes next. So a channel serves
//! one caller at a time, and any return fails all of that caller's messages. It also means that a
//! message which makes the broker close its channel harms no other.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{Channel, Confirmation, Connection};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::warn;

use super::connect::{self, Connector};
use super::envelope::Letter;
use super::values::short;
use super::{BrokerError, PATIENCE, in_time};

const CHANNELS: usize = 64;
/// Long enough for a quorum queue to elect a new leader.
const CONFIRM_PATIENCE: Duration = Duration::from_secs(3 * PATIENCE.as_secs());

pub(super) struct Publisher {
    connector: Arc<Connector>,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    idle: parking_lot::Mutex<Vec<(Arc<Connection>, Channel)>>,
    channels: Semaphore,
}

impl Publisher {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self {
            connector,
            connection: Default::default(),
            idle: Default::default(),
            channels: Semaphore::new(CHANNELS),
        }
    }

    pub async fn connection(&self) -> Result<Arc<Connection>, BrokerError> {
        let mut current = self.connection.lock().await;
        if let Some(connection) =
            current.as_ref().filter(|connection| connection.status().connected())
        {
            return Ok(connection.clone());
        }
        Ok(current.insert(Arc::new(self.connector.connect("publisher").await?)).clone())
    }

    pub async fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        letters: &[Letter<'_>],
    ) -> Result<(), BrokerError> {
        let _turn = self.channels.acquire().await;
        let (connection, channel) = self.channel().await?;
        let mut confirmed = Box::pin(publish_on(&channel, exchange, routing_key, letters));
        let result = loop {
            match timeout(CONFIRM_PATIENCE, &mut confirmed).await {
                Ok(result) => break result,
                // The messages are on their way; sending them again would only make duplicates.
                Err(_) if connection.status().blocked() => {
                    warn!(
                        "RabbitMQ is short of memory or disk and blocks publishers; run: rabbitmq-diagnostics alarms"
                    );
                }
                Err(_) => return Err(BrokerError::Silent),
            }
        };
        drop(confirmed);
        if matches!(result, Ok(()) | Err(BrokerError::Unrouted | BrokerError::Refused { .. })) {
            self.idle.lock().push((connection, channel));
        }
        result
    }

    async fn channel(&self) -> Result<(Arc<Connection>, Channel), BrokerError> {
        let open = std::iter::from_fn(|| self.idle.lock().pop())
            .find(|(_, channel)| channel.status().connected());
        if let Some(open) = open {
            return Ok(open);
        }
        let connection = self.connection().await?;
        let channel = in_time(connection.create_channel()).await?;
        in_time(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok((connection, channel))
    }

    pub async fn close(&self) {
        if let Some(connection) =
            self.connection.try_lock().ok().and_then(|mut current| current.take())
        {
            connect::close(&connection).await;
        }
    }
}

/// Sends all, then hears every confirm, so that none is left over for the channel's next caller.
async fn publish_on(
    channel: &Channel,
    exchange: &str,
    routing_key: &str,
    letters: &[Letter<'_>],
) -> Result<(), BrokerError> {
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let mut confirms = Vec::with_capacity(letters.len());
    for Letter { body, properties } in letters {
        confirms.push(
            channel
                .basic_publish(
                    short(exchange),
                    short(routing_key),
                    options,
                    body,
                    properties.clone(),
                )
                .await?,
        );
    }
    let (mut result, mut refused) = (Ok(()), 0);
    for confirm in confirms {
        match confirm.await? {
            Confirmation::Ack(None) => {}
            Confirmation::Ack(Some(_)) => result = Err(BrokerError::Unrouted),
            Confirmation::Nack(_) | Confirmation::NotRequested => {
                refused += 1;
                result = Err(BrokerError::Refused { wholly: refused == letters.len() });
            }
        }
    }
    result
}
