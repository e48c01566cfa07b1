//! Jobs from RabbitMQ, run under leased read/write locks in Redis, with their state committed once.
//!
//! The `leasehold` command runs handlers written in any language. This library is for the rest:
//!
//! - [`main`] is that whole command with your own Rust [`Handlers`] built in.
//! - [`Daemon`] runs the worker inside a program that has its own `main`.
//! - [`Client`] enqueues jobs, reads and sets state, and takes the same locks as jobs do.
//!
//! ```no_run
//! use leasehold::{Done, Handlers, Job};
//!
//! fn main() -> std::process::ExitCode {
//!     // In the config: [jobs.visit] queue = "visits", write = ["visits:${payload}"]
//!     leasehold::main(Handlers::new().with("visit", |job: Job<String>| async move {
//!         let key = format!("visits:{}", job.payload);
//!         let visits: u64 = job.state(&key)?.unwrap_or(0);
//!         Ok(Done::new().set(key, &(visits + 1))?)
//!     }))
//! }
//! ```

// The futures of the commands nest more deeply than the compiler lays out by default.
#![recursion_limit = "256"]

// Each module imports only from those below it in the table of docs/architecture.md.
mod admin;
mod admission;
mod backoff;
mod broker;
mod cli;
mod client;
mod config;
mod daemon;
mod database;
mod decode;
mod doctor;
mod error;
#[cfg(test)]
mod fuzz;
mod handler;
mod job;
mod store;
mod telemetry;
mod text;
mod tls;
mod worker;

pub use cli::main;
pub use client::{Client, Lock, LockGuard, Submission};
pub use config::{Config, ConfigError};
pub use daemon::Daemon;
pub use error::{Error, ErrorKind};
pub use handler::{Batch, Child, Failure, Handlers, Job};
pub use job::{Done, StopReason};
