//! What an `exec` handler's exit code or an `http` handler's status means, where the config says.

use crate::config::HandlerConfig;
use crate::job::{Reply, RetryAfter};

pub(super) struct Codes {
    reject: Vec<u16>,
    defer: Vec<u16>,
    unavailable: Vec<u16>,
}

impl Codes {
    pub fn new(config: &HandlerConfig, reject_by_default: &[u16]) -> Self {
        Self {
            reject: config.reject_on.as_deref().unwrap_or(reject_by_default).to_vec(),
            defer: config.defer_on.clone().unwrap_or_default(),
            unavailable: config.unavailable_on.clone().unwrap_or_default(),
        }
    }

    /// The reply that a failure with this code stands for.
    pub fn reply(&self, code: Option<u16>, error: String, after: Option<RetryAfter>) -> Reply {
        match code {
            Some(code) if self.defer.contains(&code) => Reply::Defer { after },
            Some(code) if self.unavailable.contains(&code) => Reply::Unavailable { error },
            Some(code) if self.reject.contains(&code) => Reply::Reject { error },
            _ => Reply::Retry { error, after },
        }
    }
}
