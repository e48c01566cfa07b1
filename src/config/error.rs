//! The error for a config that cannot be used.

use std::fmt::Display;

/// A config that cannot be used. The message names the key and the fix, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    pub(crate) fn at(key: impl Display, problem: impl Display) -> Self {
        Self(format!("{key}: {problem}"))
    }
}
