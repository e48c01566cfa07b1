//! Calling a job's code: a child process, an HTTP endpoint, or a Rust function.

mod breaker;
mod child;
mod exec;
mod http;
mod process;
mod protocol;
mod rust;
mod stop;

use crate::config::{Config, ConfigError, HandlerKind};
use crate::job::{Document, Reply};

pub(crate) use child::Group;
use exec::Exec;
use http::Http;
use process::Process;
pub(crate) use protocol::encode_document;
use rust::Rust;
pub use rust::{Failure, Handlers, Job};
pub(crate) use stop::Stop;

/// How a call ended. In every case but `Abandoned`, the job's code is no longer running.
#[derive(Debug)]
pub(crate) enum Ending {
    /// The handler answered, or failed in a way that spends an attempt.
    Replied(Reply),
    /// Through no fault of this job, it did not run to its end: the endpoint is down, or its child
    /// was stopped for another job. It runs again, with no attempt spent, once the handler is `ready`.
    Unavailable,
    /// It was told to stop and has stopped. `hint` is what may explain a timeout, such as its last output.
    Stopped { hint: Option<String> },
    /// It was told to stop, but may still be running elsewhere.
    Abandoned,
}

impl Ending {
    fn failed(error: impl Into<String>) -> Self {
        Self::Replied(Reply::Retry { error: error.into(), after: None })
    }
}

/// One job's handler.
pub(crate) enum Handler {
    Process(Process),
    Exec(Exec),
    Http(Http),
    Rust(Rust),
}

impl Handler {
    /// Starts the handler of the job `name`: the one in its config, or else its entry in `rust`.
    pub fn start(name: &str, config: &Config, rust: &Handlers) -> Result<Self, ConfigError> {
        let section = format!("jobs.{name}.handler");
        let job = config
            .jobs
            .get(name)
            .ok_or_else(|| ConfigError::at("jobs", format!("no job is named {name:?}")))?;
        let bound = config.bounds.reply;
        let started = match (&job.handler, rust.names().any(|known| known == name)) {
            (Some(handler), false) => match handler.kind {
                HandlerKind::Process => Process::start(name, handler, bound).map(Self::Process),
                HandlerKind::Exec => Exec::new(handler, bound).map(Self::Exec),
                HandlerKind::Http => Http::new(handler, *job.timeout, bound).map(Self::Http),
            },
            (Some(_), true) => {
                Err("this program also has a Rust handler for the job; remove one of the two"
                    .into())
            }
            (None, _) => rust.start(name).map(Self::Rust),
        };
        started.map_err(|problem| ConfigError::at(section, problem))
    }

    /// False while calls are bound to fail: the breaker is open, or no child can be started.
    /// It can stay false after `ready` resolves, until a call has shown otherwise.
    pub fn is_up(&self) -> bool {
        match self {
            Self::Process(process) => process.is_up(),
            Self::Exec(exec) => exec.breaker.is_up(),
            Self::Http(http) => http.breaker.is_up(),
            Self::Rust(_) => true,
        }
    }

    /// Resolves when a call is worth making. Cancel safe.
    pub async fn ready(&self) {
        match self {
            Self::Process(process) => process.ready().await,
            Self::Exec(exec) => exec.breaker.ready().await,
            Self::Http(http) => http.breaker.ready().await,
            Self::Rust(_) => {}
        }
    }

    /// Runs one job. The caller keeps within the job's slots, and polls this to its end.
    pub async fn call(&self, document: Document, stop: Stop) -> Ending {
        if stop.borrow().is_some() {
            return Ending::Stopped { hint: None };
        }
        // The two large futures are boxed, or every waiting job of any kind would carry their size.
        match self {
            Self::Process(process) => process.call(document, stop).await,
            Self::Exec(exec) => Box::pin(exec.call(document, stop)).await,
            Self::Http(http) => Box::pin(http.call(document, stop)).await,
            Self::Rust(rust) => rust.call(document, stop).await,
        }
    }

    /// Ends and reaps any children, within about a second. No call is running.
    pub async fn shut_down(&self) {
        if let Self::Process(process) = self {
            process.shut_down().await;
        }
    }
}

/// An error and each of its causes, on one line.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string)
    {
        // Some errors quote their cause themselves.
        if !text.ends_with(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests;
