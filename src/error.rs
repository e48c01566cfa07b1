//! The library's one public error.

use crate::broker::BrokerError;
use crate::config::ConfigError;
use crate::database::DatabaseError;
use crate::store::StoreError;

/// Why a daemon could not start, or a client's call failed. Its message holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The sort of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config or an argument is wrong; trying again will not help.
    Invalid,
    /// RabbitMQ, Redis or a database cannot be reached, or refused. A write may or may not have happened.
    Unavailable,
    /// The wait that the caller allowed is over.
    TimedOut,
    /// The job that was waited for went to the dead letters.
    Dead,
    /// The job that was waited for was cancelled.
    Cancelled,
    /// The error is of none of the other kinds.
    Other,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn other(message: impl ToString) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    pub(crate) fn of_database(name: &str, error: &DatabaseError) -> Self {
        Self::new(ErrorKind::Unavailable, error.describe(name))
    }

    /// What sort of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::invalid(error)
    }
}

impl From<BrokerError> for Error {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::UnknownQueue(_) => Self::invalid(error),
            _ => Self::new(ErrorKind::Unavailable, error),
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_) | StoreError::GrantsSuspended(_) => {
                Self::new(ErrorKind::Unavailable, error)
            }
            _ => Self::other(error),
        }
    }
}
