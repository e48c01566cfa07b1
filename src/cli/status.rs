//! `leasehold status`.

use std::cmp::Reverse;

use super::output;
use super::table::{self, age, counted};
use crate::broker::Depth;
use crate::client::{Client, FleetStatus};
use crate::error::{Error, ErrorKind};
use crate::store::{JobReport, Report};

/// Rows of running jobs, and of cancels, that are shown without `--json`.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Prints all that can be known, and then fails if a server did not answer.
pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    let status = client.status(true).await;
    if arguments.json {
        output::json(&status)?;
    } else {
        print(&status)?;
    }
    let errors: Vec<_> = [status.amqp_error, status.redis_error].into_iter().flatten().collect();
    if errors.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unavailable, errors.join("\n")))
}

fn print(status: &FleetStatus) -> Result<(), Error> {
    print_queues(status)?;
    if !status.uses_redis {
        output::note("\nReplicas report through Redis, and the config has none; set redis.url.");
    } else if !status.replicas.is_empty() {
        print_replicas(&status.replicas)?;
        print_jobs(status)?;
        print_running(&status.replicas)?;
    } else if status.redis_error.is_none() {
        let namespace = &status.namespace;
        output::note(format_args!("\nNo replica is running in the namespace {namespace:?}."));
    }
    print_cancels(status)
}

fn print_queues(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.queues.iter().map(|queue| {
        let count = |of: fn(Depth) -> u64| queue.depth.map_or("?".into(), |d| of(d).to_string());
        let state = match (queue.paused, queue.depth) {
            (Some(true), _) => "paused",
            (_, Some(Depth { consumers: 0, .. })) => "not consumed",
            (Some(false), Some(_)) => "active",
            _ => "?",
        };
        [
            queue.name.clone(),
            state.to_owned(),
            count(|depth| depth.ready),
            count(|depth| depth.delayed),
            count(|depth| depth.dead),
            count(|depth| depth.consumers),
        ]
    });
    table::print(["QUEUE", "STATE", "READY", "DELAYED", "DEAD", "CONSUMERS"], rows)
}

fn print_replicas(replicas: &[Report]) -> Result<(), Error> {
    let rows = replicas.iter().map(|replica| {
        let state = if replica.ready { "ready".to_owned() } else { replica.troubles.join("; ") };
        [
            replica.name(),
            replica.version.clone(),
            age(replica.uptime_ms),
            format!("{}/{}", replica.total(|job| job.running), replica.slots),
            replica.total(|job| job.waiting).to_string(),
            state,
        ]
    });
    output::line("")?;
    table::print(["REPLICA", "VERSION", "UP", "POOL", "WAITING", "STATE"], rows)
}

fn print_jobs(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.queues.iter().flat_map(|queue| &queue.jobs).map(|name| {
        let sum = |of: &dyn Fn(&JobReport) -> u64| {
            let reports = status.replicas.iter().filter_map(|replica| replica.jobs.get(name));
            reports.map(of).sum::<u64>().to_string()
        };
        let settled = |outcome| sum(&|job| job.outcomes.get(outcome).copied().unwrap_or_default());
        let (running, waiting) = (sum(&|job| job.running), sum(&|job| job.waiting));
        [name.clone(), running, waiting, settled("done"), settled("retried"), settled("dead")]
    });
    output::line("")?;
    table::print(["JOB", "RUNNING", "WAITING", "DONE", "RETRIED", "DEAD"], rows)
}

fn print_running(replicas: &[Report]) -> Result<(), Error> {
    let mut running: Vec<_> = replicas
        .iter()
        .flat_map(|replica| replica.running.iter().map(move |job| (job, replica)))
        .collect();
    if running.is_empty() {
        return Ok(());
    }
    running.sort_by_key(|(job, _)| Reverse(job.age_ms));
    let rows = running.iter().take(SHOWN).map(|(job, replica)| {
        [job.job.clone(), job.id.clone(), job.attempt.to_string(), age(job.age_ms), replica.name()]
    });
    output::line("")?;
    table::print(["RUNNING", "ID", "ATTEMPT", "AGE", "REPLICA"], rows)?;
    print_rest(replicas.iter().map(|replica| replica.total(|job| job.running)).sum(), "younger job")
}

fn print_cancels(status: &FleetStatus) -> Result<(), Error> {
    if status.latest_cancels.is_empty() {
        return Ok(());
    }
    let latest = status.latest_cancels.iter().take(SHOWN);
    let rows = latest.map(|cancel| [cancel.job.clone(), cancel.id.clone(), age(cancel.age_ms)]);
    output::line("")?;
    table::print(["CANCELLED", "ID", "AGO"], rows)?;
    print_rest(status.cancels, "older cancel")
}

fn print_rest(total: u64, noun: &str) -> Result<(), Error> {
    match total.saturating_sub(SHOWN as u64) {
        0 => Ok(()),
        rest => output::line(format_args!("… and {}", counted(rest, noun))),
    }
}
