//! The no-op job on apalis-amqp: `bench-apalis AMQP_URL QUEUE`.

use anyhow::{Result, bail};
use apalis::prelude::*;
use apalis_amqp::{AmqpBackend, Config};
use bench_probe::{Probe, Work};

const PREFETCH: u16 = 1000;

async fn work(job: Option<Work>, probe: Data<Probe>) -> Result<(), BoxDynError> {
    if let Some(job) = job {
        probe.mark(job.n);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, queue] = arguments.as_slice() else { bail!("usage: bench-apalis AMQP_URL QUEUE") };
    let config = Config::default().queue(queue.as_str()).quorum(true).prefetch_count(PREFETCH);
    let mut backend = AmqpBackend::<Option<Work>>::new_from_addr(url)?.with_config(config);
    // Version 1.0.0 panics in a worker that has published nothing.
    backend.push(None).await?;
    WorkerBuilder::new("bench").backend(backend).data(Probe::open()?).build(work).run().await?;
    Ok(())
}
