//! `leasehold run` runs the daemon.

use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};

use super::runtime::block_on_threads;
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
    // Each child process takes several open files, and the usual soft limit is 1,024.
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(soft, hard)| {
        setrlimit(RLIMIT_NOFILE, soft.max(hard.min(WANTED_OPEN_FILES)), hard)
    });
    let result = block_on_threads(threads, Daemon::new(config).handlers(handlers).run());
    log_queue::flush();
    result
}
