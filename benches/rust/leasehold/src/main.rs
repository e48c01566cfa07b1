//! leasehold with the benchmark's Rust handler. It has the whole command line, so it also runs the
//! Python handler.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use bench_probe::{Probe, Work};
use leasehold::{Batch, Done, Failure, Handlers, Job};

/// Adds one to each key that the config gives the job.
async fn work(probe: Probe, ends: Option<Probe>, job: Job<Work>) -> Result<Done, Failure> {
    probe.mark(job.payload.n);
    if job.payload.ms > 0 {
        tokio::time::sleep(Duration::from_millis(job.payload.ms)).await;
    }
    if let Some(ends) = ends {
        ends.mark(job.payload.n);
    }
    let mut done = Done::new();
    for key in job.write_keys() {
        let count: u64 = job.state(key)?.unwrap_or(0);
        done = done.set(key, &(count + 1))?;
    }
    Ok(done)
}

/// Sleeps as long as one job would, however many it has.
async fn work_on_batch(probe: Probe, batch: Batch<Work>) -> Result<Done, Failure> {
    batch.jobs.iter().for_each(|job| probe.mark(job.payload.n));
    let ms = batch.jobs.iter().map(|job| job.payload.ms).max().unwrap_or(0);
    tokio::time::sleep(Duration::from_millis(ms)).await;
    Ok(Done::new())
}

fn main() -> io::Result<ExitCode> {
    let mut handlers = Handlers::new();
    // A job cannot have both a Rust handler and one in the config.
    if let Some(takes) = env::var_os("BENCH_RUST_HANDLER") {
        let (probe, ends) = (Probe::open()?, Probe::for_ends()?);
        handlers = if takes == "batches" {
            handlers.with_batch("work", move |batch| work_on_batch(probe, batch))
        } else {
            handlers.with("work", move |job| work(probe, ends, job))
        };
    }
    Ok(leasehold::main(handlers))
}
