//! `leasehold run` runs the daemon. This file also builds the Tokio runtime for every command.

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};

use crate::config::Config;
use crate::daemon::Daemon;
use crate::error::Error;
use crate::handler::Handlers;
use crate::telemetry::{log_queue, logs};

const MAX_THREADS: usize = 4;
/// The soft limit on open files is raised to this, if the hard limit allows.
const WANTED_OPEN_FILES: nix::libc::rlim_t = 65_536;

pub(super) fn run(config: Config, handlers: Handlers) -> Result<(), Error> {
    logs::start_queued(config.log.level, config.log.format);
    // The count follows the container's CPU limit, not the machine's cores.
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    // The other CPUs are left for the handlers, which never run on these threads.
    let threads = (cpus / 2).clamp(1, MAX_THREADS);
    // Raise the limit on open files: each child process takes several, and the usual soft limit is
    // 1,024.
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(soft, hard)| {
        setrlimit(RLIMIT_NOFILE, soft.max(hard.min(WANTED_OPEN_FILES)), hard)
    });
    let result = block_on(threads, Daemon::new(config).handlers(handlers).run());
    log_queue::flush();
    result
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
    let result = runtime.block_on(work);
    // Leak the runtime, as the process is about to exit. Dropping it would wait for whatever blocks
    // a thread, and cancelling its tasks makes the AMQP client panic if it is connecting.
    std::mem::forget(runtime);
    result
}
