//! Why a call of the database failed.

use tokio_postgres::error::SqlState;

use crate::text::with_causes;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum DatabaseError {
    /// A row that the call needs is locked. Nothing was changed, and the call may succeed in a
    /// moment.
    #[error("has a transaction open on this job's rows")]
    Busy,
    #[error("lacks the schema leasehold")]
    NoSchema,
    #[error("has version {0} of the schema leasehold, which is older than this program")]
    OlderSchema(i32),
    #[error("has version {0} of the schema leasehold, which is newer than this program")]
    NewerSchema(i32),
    #[error("refuses our role: {0}")]
    Denied(String),
    /// The call may or may not have taken effect.
    #[error("is not available: {0}")]
    Unavailable(String),
}

impl DatabaseError {
    /// Returns what the operator can do about the error, for the database of this name.
    pub fn fix(&self, name: &str) -> Option<String> {
        match self {
            Self::NoSchema => Some(format!("run: leasehold database migrate {name}")),
            Self::OlderSchema(_) => Some(format!(
                "as the role that owns the schema, run: leasehold database migrate {name}"
            )),
            Self::NewerSchema(_) => Some("upgrade leasehold".to_owned()),
            Self::Denied(_) => Some(
                "grant it USAGE on the schema leasehold and EXECUTE on all its functions"
                    .to_owned(),
            ),
            Self::Busy | Self::Unavailable(_) => None,
        }
    }

    /// Describes the error and its fix in a whole sentence about the database of this name.
    pub fn describe(&self, name: &str) -> String {
        let fix = self.fix(name).map(|fix| format!("; {fix}")).unwrap_or_default();
        format!("the database {name:?} {self}{fix}")
    }

    /// Wraps an error that says nothing of the schema or of our role's rights on it.
    pub(super) fn unavailable(error: &tokio_postgres::Error) -> Self {
        Self::Unavailable(cause_of(error))
    }
}

/// Returns the server's own message if the server sent the error, and otherwise the client's.
pub(super) fn cause_of(error: &tokio_postgres::Error) -> String {
    error.as_db_error().map_or_else(|| with_causes(error), |refusal| refusal.message().to_owned())
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else { return Self::unavailable(&error) };
        match *refusal.code() {
            SqlState::LOCK_NOT_AVAILABLE | SqlState::T_R_DEADLOCK_DETECTED => Self::Busy,
            SqlState::INVALID_SCHEMA_NAME | SqlState::UNDEFINED_FUNCTION => Self::NoSchema,
            SqlState::INSUFFICIENT_PRIVILEGE => Self::Denied(refusal.message().to_owned()),
            _ => Self::unavailable(&error),
        }
    }
}

/// Prepares a call's answer for a retry loop that is to wait only for locked rows. Any other answer ends the loop, and
/// is its inner result.
pub(crate) fn retry_only_if_busy<T>(
    answer: Result<T, DatabaseError>,
) -> Result<Result<T, DatabaseError>, DatabaseError> {
    match answer {
        Err(DatabaseError::Busy) => Err(DatabaseError::Busy),
        answer => Ok(answer),
    }
}
