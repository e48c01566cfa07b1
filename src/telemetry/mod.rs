//! Metrics, traces and logs.

pub(crate) mod logs;
mod metrics;
mod traces;

pub(crate) use metrics::{JobMetrics, Metrics, Outcome, QueueMetrics};
pub(crate) use traces::{Span, Tracer};
