//! The settings in a job's `batch` and `debounce` tables.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::values::Period;
use crate::job::Template;

/// Gives the handler several jobs in one call.
#[derive(Clone, Copy, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct BatchConfig {
    /// The most jobs in one call.
    #[default(100)]
    pub size: usize,
    /// How long a job waits for others to fill its batch.
    #[default(Period(Duration::from_millis(50)))]
    pub wait: Period,
}

/// Of the jobs that share a key and follow each other closely, only the last runs.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DebounceConfig {
    /// By default, all jobs of this name share one key.
    pub key: Option<Template>,
    /// The last job runs once none has come for this long.
    pub quiet: Period,
    /// If jobs keep coming, the latest runs this long after the first. By default, it waits for quiet.
    pub at_most: Option<Period>,
}
