//! Runs a command's work on a Tokio runtime of its own.

use crate::error::Error;

pub(super) fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    block_on_threads(1, work)
}

pub(super) fn block_on_threads<T>(
    threads: usize,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .map_err(Error::other)?;
    let result = runtime.block_on(work);
    // Leak the runtime, as the process is about to exit. Dropping it would wait for whatever blocks
    // a thread, and cancelling its tasks makes the AMQP client panic if it is connecting.
    std::mem::forget(runtime);
    result
}
