//! Handlers that are Rust functions in the daemon's own program.

mod batch;
mod failure;
mod job;

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::result::HandlerResult;
use super::stop::{self, StopSignal};
use crate::job::{Done, JobDocument, Reply, RunUpdate};
pub use batch::Batch;
pub use failure::Failure;
pub use job::{Child, Job};

/// A user's function behind one signature, whatever its payload type.
type Function = dyn Fn(JobDocument, &Arc<CancellationToken>) -> BoxFuture<'static, Result<Done, Failure>>
    + Send
    + Sync;

#[derive(Clone)]
pub(super) struct RustHandler {
    function: Arc<Function>,
    pub takes_batches: bool,
    /// This is cancelled when the replica begins to drain. Each job clones the `Arc`, as cloning the token takes a lock.
    pub draining: Arc<CancellationToken>,
}

impl RustHandler {
    pub fn new<T, F, R>(handler: F) -> Self
    where
        T: DeserializeOwned,
        F: Fn(Job<T>) -> R + Send + Sync + 'static,
        R: Future<Output = Result<Done, Failure>> + Send + 'static,
    {
        let function =
            move |document, draining: &_| boxed_call(Job::read(document, draining).map(&handler));
        Self { function: Arc::new(function), takes_batches: false, draining: Arc::default() }
    }

    pub fn for_batches<T, F, R>(handler: F) -> Self
    where
        T: DeserializeOwned,
        F: Fn(Batch<T>) -> R + Send + Sync + 'static,
        R: Future<Output = Result<Done, Failure>> + Send + 'static,
    {
        let function =
            move |document, draining: &_| boxed_call(Batch::read(document, draining).map(&handler));
        Self { function: Arc::new(function), takes_batches: true, draining: Arc::default() }
    }

    pub async fn call(&self, document: JobDocument, mut stop: StopSignal) -> HandlerResult {
        let status = Arc::clone(&document.status);
        let call = AssertUnwindSafe(async { (self.function)(document, &self.draining).await })
            .catch_unwind();
        tokio::select! {
            biased;
            _ = stop::requested(&mut stop) => HandlerResult::Stopped { hint: None },
            ended = call => match ended {
                // A function that has learnt of its stop may have left its work early.
                Ok(Ok(_)) if status.has_handler_seen_stop() => HandlerResult::Stopped { hint: None },
                Ok(Ok(done)) => HandlerResult::Replied(Reply::Done(done)),
                Ok(Err(mut failure)) => {
                    status.update(RunUpdate { checkpoint: failure.checkpoint.take(), progress: None });
                    HandlerResult::Replied(failure.into_reply())
                }
                Err(panic) => HandlerResult::failed(format!("the handler panicked: {}", panic_message(&*panic))),
            },
        }
    }
}

/// Boxes the function's future, or the failure to read its payload.
fn boxed_call(
    call: Result<impl Future<Output = Result<Done, Failure>> + Send + 'static, Failure>,
) -> BoxFuture<'static, Result<Done, Failure>> {
    call.map_or_else(|failure| std::future::ready(Err(failure)).boxed(), FutureExt::boxed)
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("(no message)")
}
