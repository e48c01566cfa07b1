//! The ending of a job that its handler may not know of, and that the handler's monitor is therefore told.

use serde::Serialize;
use serde_json::value::RawValue;

/// docs/handlers.md describes each case.
#[derive(Debug, Serialize)]
#[serde(tag = "as", rename_all = "lowercase")]
pub(crate) enum Ending<'a> {
    /// The job becomes a dead letter, though its handler has not rejected it.
    Dead {
        reason: &'static str,
        error: &'a str,
    },
    /// With `revoked`, some replica's monitor has asked for the cancel, and not the operator.
    Cancelled {
        was_running: bool,
        revoked: bool,
    },
    Superseded,
    /// Another message has done the job.
    Duplicate,
    /// The job's transaction has committed, but its handler may not have got any further.
    Committed {
        result: &'a RawValue,
    },
}
