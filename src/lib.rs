//! A worker daemon.

mod config;
mod handler;
mod job;

pub use config::{Config, ConfigError};
pub use handler::Handlers;
pub use job::Done;
