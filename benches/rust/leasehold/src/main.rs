//! leasehold with the benchmark's Rust handler. It has the whole command line, so it also runs the
//! Python handler.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use bench_probe::{Probe, Work};
use leasehold::{Done, Failure, Handlers, Job};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Adds one to the job's key, if the config gives it one.
async fn work(probe: Probe, job: Job<Work>) -> Result<Done, Failure> {
    probe.mark(job.payload.n);
    if job.payload.ms > 0 {
        tokio::time::sleep(Duration::from_millis(job.payload.ms)).await;
    }
    let Some(key) = job.write_keys().first() else { return Ok(Done::new()) };
    let count: u64 = job.state(key)?.unwrap_or(0);
    Ok(Done::new().set(key, &(count + 1))?)
}

fn main() -> io::Result<ExitCode> {
    let mut handlers = Handlers::new();
    // A job cannot have both a Rust handler and one in the config.
    if env::var_os("BENCH_RUST_HANDLER").is_some() {
        let probe = Probe::open()?;
        handlers = handlers.with("work", move |job| work(probe, job));
    }
    Ok(leasehold::main(handlers))
}
