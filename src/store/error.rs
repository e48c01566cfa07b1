//! What can go wrong with Redis.

use crate::config::UnreadableFile;

/// The version of the layout of Redis keys.
pub(super) const FORMAT: &str = "1";

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// The call may or may not have run.
    #[error("Redis is not available: {0}")]
    Unavailable(String),
    #[error(
        "this namespace is stored in format {0}, and this version knows only format {FORMAT}; upgrade leasehold"
    )]
    Format(String),
    #[error("Redis holds something unexpected: {0}")]
    Malformed(String),
    #[error("Redis refused: {0}")]
    Refused(String),
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        match error.code() {
            Some("FORMAT") => Self::Format(error.detail().unwrap_or_default().to_owned()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<UnreadableFile> for StoreError {
    fn from(error: UnreadableFile) -> Self {
        Self::Unavailable(error.to_string())
    }
}
