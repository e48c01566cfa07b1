//! What the daemon reports of itself: Prometheus metrics, OpenTelemetry traces and logs.

pub(crate) mod log_queue;
pub(crate) mod logs;
mod metrics;
mod traces;

pub(crate) use metrics::{
    DatabaseMetrics, JobMetrics, Metrics, OrderMetrics, OutcomeLabel, QueueMetrics,
};
pub(crate) use traces::{Span, Tracer};
