//! `leasehold run`.

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};

use crate::config::Config;
use crate::daemon::Daemon;
use crate::error::Error;
use crate::handler::Handlers;
use crate::telemetry::logs;

pub(super) fn run(config: Config, handlers: Handlers) -> Result<(), Error> {
    logs::start(config.log.level, config.log.format);
    // This counts the container's CPU limit, not the machine's cores.
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    // The rest are for the handlers, which never run on these threads.
    let threads = (cpus / 2).clamp(1, 4);
    // Each child takes several descriptors, and the usual soft limit is 1,024.
    let _ = getrlimit(RLIMIT_NOFILE)
        .and_then(|(soft, hard)| setrlimit(RLIMIT_NOFILE, soft.max(hard.min(65_536)), hard));
    block_on(threads, Daemon::new(config).handlers(handlers).run())
}

pub(super) fn block_on<T>(
    threads: usize,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .map_err(Error::other)?;
    let ended = runtime.block_on(work);
    // Nothing that still blocks a thread may hold up the exit.
    runtime.shutdown_background();
    ended
}
