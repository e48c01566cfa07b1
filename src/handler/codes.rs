//! Turns an `exec` handler's exit code or an `http` handler's status into a reply.

use crate::config::HandlerConfig;
use crate::job::{Reply, RetryAfter};

/// The codes in the config's `reject_on`, `defer_on` and `unavailable_on`.
pub(super) struct FailureCodes {
    reject: Vec<u16>,
    defer: Vec<u16>,
    unavailable: Vec<u16>,
}

impl FailureCodes {
    pub fn new(config: &HandlerConfig, reject_by_default: &[u16]) -> Self {
        Self {
            reject: config.reject_on.as_deref().unwrap_or(reject_by_default).to_vec(),
            defer: config.defer_on.clone().unwrap_or_default(),
            unavailable: config.unavailable_on.clone().unwrap_or_default(),
        }
    }

    /// Returns the reply that a failure with this code stands for. An unlisted code is retried.
    pub fn reply_for(&self, code: Option<u16>, error: String, after: Option<RetryAfter>) -> Reply {
        match code {
            Some(code) if self.defer.contains(&code) => Reply::Defer { after },
            Some(code) if self.unavailable.contains(&code) => Reply::Unavailable { error },
            Some(code) if self.reject.contains(&code) => Reply::reject(error),
            _ => Reply::Retry { error, after },
        }
    }
}
