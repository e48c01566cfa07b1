//! What can go wrong with the broker, and what its refusals mean.

use std::time::Duration;

use lapin::protocol::{AMQPError, AMQPErrorKind, AMQPHardError, AMQPSoftError};

/// How long the broker may take over any one request before it counts as not answering.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum BrokerError {
    #[error("cannot connect to RabbitMQ at {url}: {cause}")]
    Connect { url: String, cause: String },
    #[error("RabbitMQ: {0}")]
    Amqp(lapin::Error),
    #[error("RabbitMQ sent a message that cannot be read, such as one whose id is not UTF-8")]
    Unreadable,
    #[error("RabbitMQ did not answer in time")]
    TimedOut,
    #[error(
        "RabbitMQ is short of memory or disk and blocks publishers; run: rabbitmq-diagnostics alarms"
    )]
    Blocked,
    #[error("RabbitMQ ended the consumer: the queue was deleted, or the connection was closed")]
    ConsumerEnded,
    #[error("RabbitMQ's queue limit leaves no room for a delay queue; run: leasehold doctor")]
    NoRoomForDelays,
    #[error(
        "another command, console or consumer has these messages in hand; try again when it is done"
    )]
    BeingRead,
    /// The broker returned a message. Of those that were sent together, it took all but perhaps those at `indexes`.
    /// This has nothing to do with an *unrouted* message, which no job of the config takes.
    #[error("RabbitMQ has no queue for the message")]
    Unrouted { indexes: Vec<usize> },
    /// Of the messages that were sent together, the broker took all but those at `indexes`.
    #[error("RabbitMQ refused the message; its queue may be full")]
    Refused { indexes: Vec<usize> },
    /// The messages at `indexes` were refused for their size, so trying again does not help.
    #[error("RabbitMQ refused the message, as it is larger than max_message_size, {limit} bytes")]
    TooLarge { indexes: Vec<usize>, limit: usize },
    #[error(
        "{0:?} is a stream, which would skip jobs and never take one back; \
         jobs need a quorum or classic queue"
    )]
    Stream(String),
    #[error("cannot read the policies from RabbitMQ's management API: {0}")]
    Management(String),
    #[error("the queue {0:?} does not exist yet, and the config has `declare = false` for it")]
    Undeclared(String),
    #[error("the exchange {0:?} of `publish_to` does not exist; declare it")]
    NoExchange(String),
    #[error("no job in the config has the queue {0:?}")]
    UnknownQueue(String),
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            lapin::ErrorKind::ParsingError(_) => Self::Unreadable,
            // The headers that the broker adds can take a delivery past the largest frame.
            lapin::ErrorKind::ProtocolError(refusal)
                if *refusal.kind() == AMQPErrorKind::Hard(AMQPHardError::FRAMEERROR) =>
            {
                Self::Unreadable
            }
            _ => Self::Amqp(error),
        }
    }
}

impl BrokerError {
    fn refusal(&self, code: AMQPSoftError) -> Option<&AMQPError> {
        let Self::Amqp(error) = self else { return None };
        let lapin::ErrorKind::ProtocolError(refusal) = error.kind() else { return None };
        (*refusal.kind() == AMQPErrorKind::Soft(code)).then_some(refusal)
    }

    /// The broker's text for a request that it finds invalid. All such requests get the same code.
    pub(super) fn precondition_failure(&self) -> Option<&str> {
        self.refusal(AMQPSoftError::PRECONDITIONFAILED).map(|error| error.get_message().as_str())
    }

    /// Whether a publish has failed as its queue or its exchange does not exist.
    pub(super) fn is_missing_target(&self) -> bool {
        matches!(self, Self::Unrouted { .. }) || self.is_not_found()
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.refusal(AMQPSoftError::NOTFOUND).is_some()
    }

    /// Whether another connection has the exclusive queue.
    pub(super) fn is_locked(&self) -> bool {
        self.refusal(AMQPSoftError::RESOURCELOCKED).is_some()
    }

    /// Whether the broker may have taken a message although publishing it failed with this error.
    pub fn may_have_published(&self) -> bool {
        matches!(self, Self::Amqp(_) | Self::TimedOut | Self::Blocked | Self::Unrouted { .. })
    }

    /// Whether a publish has failed because of where one of its messages was to go, and not because of the connection.
    pub fn is_about_destination(&self) -> bool {
        matches!(self, Self::Unrouted { .. } | Self::Undeclared(_) | Self::NoRoomForDelays)
            || self.is_not_found()
            || self.is_access_refused()
            || self.precondition_failure().is_some()
    }

    pub fn is_access_refused(&self) -> bool {
        self.refusal(AMQPSoftError::ACCESSREFUSED).is_some()
    }

    /// Whether the vhost or the cluster has as many queues as it may have.
    pub fn is_queue_limit(&self) -> bool {
        self.precondition_failure().is_some_and(|text| text.contains("queue limit"))
    }

    /// RabbitMQ 4.3 refuses `x-consumer-timeout` for a classic queue.
    pub(super) fn refuses_consumer_timeout(&self) -> bool {
        self.precondition_failure()
            .is_some_and(|text| text.contains("invalid arg 'x-consumer-timeout'"))
    }

    /// The broker's `max_message_size`, if this error refuses a message for exceeding it.
    pub(super) fn size_limit(&self) -> Option<usize> {
        let (_, rest) = self.precondition_failure()?.split_once("is larger than")?;
        rest.rsplit(' ').next()?.parse().ok()
    }
}

pub(super) fn unless_missing<T>(found: Result<T, BrokerError>) -> Result<Option<T>, BrokerError> {
    match found {
        Err(error) if error.is_not_found() => Ok(None),
        found => found.map(Some),
    }
}

pub(super) async fn with_timeout<T, E: Into<BrokerError>>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, BrokerError> {
    tokio::time::timeout(RESPONSE_TIMEOUT, call)
        .await
        .map_err(|_| BrokerError::TimedOut)?
        .map_err(Into::into)
}
