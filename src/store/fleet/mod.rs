//! What replicas and the operator tell each other through Redis.
//!
//! - `heartbeat.rs` and `heartbeat.lua` publish a report (`report.rs`) and fetch the controls.
//! - `replicas.rs` reads the reports.
//! - `controls.rs` and `controls.lua` change the controls.
//! - `questions.rs` asks all replicas about one job or lock.

pub(super) mod cancels;
pub(super) mod controls;
pub(super) mod heartbeat;
pub(super) mod questions;
pub(super) mod replicas;
pub(super) mod report;
