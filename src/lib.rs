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

// Each module imports only from those below it.

mod cli; // A file for each command.

mod daemon; // Wires the parts together, and handles signals and reloads.

mod admin; // HTTP: probes, metrics and the console.

mod doctor; // Checks of the servers and the handlers.

mod client; // What commands, the console and programs do to a fleet from outside.

mod error; // The public error.

mod worker; // A job's path, the pool and the drain.

mod admission; // Deciding which job starts, waits or is deferred; no I/O.

mod decode; // From a message to its job, id and keys.

mod handler; // Calling a job's code.

mod broker; // RabbitMQ.

mod store; // Redis.

mod database; // PostgreSQL.

mod telemetry; // Metrics, traces and logs.

mod tls; // What TLS clients share.

mod config; // Schema, loading and validation.

mod job; // Plain data: messages, replies and templates.

mod backoff;
mod error_text;
#[cfg(test)]
mod fuzz;

pub use cli::main;
pub use client::{Client, Lock, LockGuard, Submission};
pub use config::{Config, ConfigError};
pub use daemon::Daemon;
pub use error::{Error, ErrorKind};
pub use handler::{Batch, Child, Failure, Handlers, Job};
pub use job::Done;
