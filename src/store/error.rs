//! What can go wrong with Redis.

use crate::config::UnreadableCredentialFile;

/// The version of the layout of Redis keys.
pub(super) const FORMAT: &str = "2";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum StoreError {
    /// The call may or may not have run.
    #[error("Redis is not available: {0}")]
    Unavailable(String),
    /// Redis grants no locks until a migration has ended, or the leases that it may have forgotten have run out.
    #[error("Redis is not available: {0}")]
    GrantsSuspended(&'static str),
    #[error(
        "this namespace is still stored in format 1; start a replica of this version, which migrates it"
    )]
    NotMigrated,
    #[error(
        "this namespace is stored in format {0}, and this version knows only format {FORMAT}; upgrade leasehold"
    )]
    Format(String),
    #[error("Redis holds something unexpected: {0}")]
    Malformed(String),
    #[error("Redis refused: {0}")]
    Refused(String),
}

impl StoreError {
    pub(super) fn state_is_not_json(key: &str) -> Self {
        Self::Malformed(format!("the state of {key:?} is not JSON; replace it with `state set`"))
    }
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        // Our scripts raise FORMAT, with the stored format as its detail, and EPOCH, if Redis is not at the
        // position that the caller last saw or a later one in that epoch. TRYAGAIN and ASK come from a Cluster.
        match error.code() {
            Some("FORMAT") if error.detail() == Some("1") => Self::NotMigrated,
            Some("EPOCH") => Self::Unavailable("its data has been emptied or replaced".to_owned()),
            Some("TRYAGAIN" | "ASK") => {
                Self::Unavailable("the namespace's slot is moving to another node".to_owned())
            }
            Some("FORMAT") => Self::Format(error.detail().unwrap_or_default().to_owned()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

/// Password and certificate files are read to connect, so the next try may find them readable.
impl From<UnreadableCredentialFile> for StoreError {
    fn from(error: UnreadableCredentialFile) -> Self {
        Self::Unavailable(error.to_string())
    }
}
