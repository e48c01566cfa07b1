//! `leasehold status` prints the fleet's problems, queues, outboxes, schedules, replicas, jobs and cancels.

use std::cmp::Reverse;
use std::time::Duration;

use super::table::{self, age, counted};
use super::{order, output};
use crate::broker::QueueDepth;
use crate::client::{Client, FleetStatus};
use crate::database::{DestinationStatus, MAX_COUNTED};
use crate::error::{Error, ErrorKind};
use crate::job::Progress;
use crate::store::{JobReport, Report};

/// Without `--json`, the tables of running jobs, halted keys and cancels have at most this many rows.
const MAX_ROWS: usize = 20;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Prints all that can be known, and then fails if a server did not answer.
pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    // This process is no replica, so it must look for the delay queues that those have added, and has no report.
    let (find_unknown_delay_queues, own_report) = (true, None);
    let status = client.status(find_unknown_delay_queues, RESPONSE_TIMEOUT, own_report).await;
    if arguments.json {
        output::json(&status)?;
    } else {
        print(&status)?;
    }
    let errors: Vec<_> = status.server_errors().cloned().collect();
    if errors.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unavailable, errors.join("\n")))
}

fn print(status: &FleetStatus) -> Result<(), Error> {
    // The problems begin with the servers' errors. Skip those, as `run` returns them as its error.
    status.problems.iter().skip(status.server_errors().count()).for_each(output::note);
    print_queues(status)?;
    print_backlogs(status)?;
    print_ordered_queues(status)?;
    print_outboxes(status)?;
    print_schedules(status)?;
    if !status.uses_redis {
        output::note("\nReplicas report through Redis, and the config has none; set redis.url.");
    } else if !status.replicas.is_empty() {
        print_replicas(&status.replicas)?;
        print_jobs(status)?;
        print_running(&status.replicas)?;
        print_redis_copies(status)?;
    } else if status.redis_error.is_none() {
        let namespace = &status.namespace;
        output::note(format_args!("\nNo replica is running in the namespace {namespace:?}."));
    }
    print_cancels(status)
}

fn print_redis_copies(status: &FleetStatus) -> Result<(), Error> {
    match status.redis_copies {
        None => Ok(()),
        Some(1) => output::line("\nA commit has 1 copy: no Redis replica confirms it."),
        Some(copies) => output::line(format!("\nA commit has {copies} copies in Redis.")),
    }
}

fn print_queues(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.queues.iter().map(|queue| {
        let count = |field: fn(QueueDepth) -> u64| {
            queue.depth.map_or("?".into(), |depth| field(depth).to_string())
        };
        // Count replicas by their reports. The broker counts several consumers for a replica whose
        // window has grown.
        let takes_jobs =
            |report: &&Report| !report.draining && report.paused.get(&queue.name) == Some(&false);
        let is_known = status.uses_redis && status.redis_error.is_none();
        let replicas = is_known.then(|| status.replicas.iter().filter(takes_jobs).count());
        let state = match (queue.paused, queue.depth) {
            (Some(true), _) => "paused",
            (_, Some(QueueDepth { consumers: 0, .. })) => "not consumed",
            (Some(false), Some(_)) => "active",
            _ => "?",
        };
        [
            queue.name.clone(),
            state.to_owned(),
            count(|depth| depth.ready),
            count(|depth| depth.delayed),
            match queue.depth {
                // The count would leave out the dead letters that a reader holds.
                Some(QueueDepth { dead_being_read: true, .. }) => "being read".to_owned(),
                _ => count(|depth| depth.dead),
            },
            replicas.map_or("?".to_owned(), |count| count.to_string()),
        ]
    });
    table::print(["QUEUE", "STATE", "READY", "DELAYED", "DEAD", "REPLICAS"], rows)
}

/// Prints how many jobs are set aside, and the tenants that have the most jobs waiting.
fn print_backlogs(status: &FleetStatus) -> Result<(), Error> {
    for queue in &status.queues {
        if let Some(QueueDepth { set_aside: count @ 1.., .. }) = queue.depth {
            let name = &queue.name;
            output::line(format!(
                "Of the ready jobs of {name:?}, overflow queues have {count} set aside."
            ))?;
        }
    }
    let tenants =
        status.queues.iter().flat_map(|queue| queue.tenants.iter().map(move |it| (queue, it)));
    let rows = tenants.map(|(queue, tenant)| {
        let name = if tenant.tenant.is_empty() { "(no tenant)" } else { &tenant.tenant };
        [
            name.to_owned(),
            queue.name.clone(),
            tenant.running.to_string(),
            tenant.waiting.to_string(),
        ]
    });
    table::print_section(["TENANT", "QUEUE", "RUNNING", "WAITING"], rows)
}

fn print_ordered_queues(status: &FleetStatus) -> Result<(), Error> {
    let ordered =
        status.queues.iter().filter_map(|queue| Some((&queue.name, queue.order.as_ref()?)));
    let rows = ordered.clone().map(|(name, order)| {
        let summary = &order.summary;
        let is_sequencer = |replica: &&Report| Some(&replica.id) == summary.sequencer.as_ref();
        let replica = status.replicas.iter().find(is_sequencer);
        let sequencer = match (replica.map(Report::name), summary.other_consumers) {
            (None, _) => "none".to_owned(),
            (Some(name), 0) if summary.in_turn_but_unforwarded > 0 => {
                format!("{name}, blocked by RabbitMQ")
            }
            (Some(name), 0) => name,
            // The sequencer begins only after these other consumers have left the producers' queue.
            (Some(name), others) => format!("{name}, after {}", counted(others, "other consumer")),
        };
        let in_turn = summary.running + summary.in_turn_but_unforwarded;
        let [in_turn, waiting, halted, parked] =
            [in_turn, summary.waiting, summary.halted, summary.parked]
                .map(|count| count.to_string());
        [name.clone(), in_turn, waiting, halted, parked, sequencer]
    });
    table::print_section(["ORDERED", "IN TURN", "WAITING", "HALTED", "PARKED", "SEQUENCER"], rows)?;
    let places = ordered
        .flat_map(|(name, order)| order.keys.iter().map(move |first| (name.as_str(), first)));
    let halted = places.filter(|(_, first)| first.is_halted()).take(MAX_ROWS);
    table::print_section(order::HEADER, halted.map(|(queue, first)| order::row(queue, first)))
}

fn print_outboxes(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.outboxes.iter().flat_map(|outbox| {
        outbox.waiting.iter().map(
            |DestinationStatus { destination, messages, oldest_ms, .. }| {
                let more = if *messages >= MAX_COUNTED { "+" } else { "" };
                [
                    outbox.database.clone(),
                    destination.to_string(),
                    format!("{messages}{more}"),
                    age(*oldest_ms),
                ]
            },
        )
    });
    table::print_section(["OUTBOX", "DESTINATION", "WAITING", "OLDEST"], rows)
}

fn print_schedules(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.schedules.iter().map(|schedule| {
        let [last, next] =
            [&schedule.last, &schedule.next].map(|time| time.clone().unwrap_or("-".to_owned()));
        [schedule.name.clone(), schedule.job.clone(), schedule.cron.clone(), last, next]
    });
    table::print_section(["SCHEDULE", "JOB", "CRON", "LAST", "NEXT"], rows)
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
    table::print_section(["REPLICA", "VERSION", "UP", "POOL", "WAITING", "STATE"], rows)
}

fn print_jobs(status: &FleetStatus) -> Result<(), Error> {
    let rows = status.queues.iter().flat_map(|queue| &queue.jobs).map(|name| {
        let sum = |field: &dyn Fn(&JobReport) -> u64| {
            let reports = status.replicas.iter().filter_map(|replica| replica.jobs.get(name));
            reports.map(field).sum::<u64>().to_string()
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
    let rows = running.iter().take(MAX_ROWS).map(|(job, replica)| {
        let progress = job.progress.as_ref().map(Progress::to_string).unwrap_or_default();
        [
            job.job.clone(),
            job.id.clone(),
            job.attempt.to_string(),
            age(job.age_ms),
            replica.name(),
            progress,
        ]
    });
    table::print_section(["RUNNING", "ID", "ATTEMPT", "AGE", "REPLICA", "PROGRESS"], rows)?;
    let total = replicas.iter().map(|replica| replica.total(|job| job.running)).sum();
    table::print_omitted(total, MAX_ROWS, "younger job")
}

fn print_cancels(status: &FleetStatus) -> Result<(), Error> {
    if status.latest_cancels.is_empty() {
        return Ok(());
    }
    let latest = status.latest_cancels.iter().take(MAX_ROWS);
    let rows = latest.map(|cancel| [cancel.job.clone(), cancel.id.clone(), age(cancel.age_ms)]);
    table::print_section(["CANCELLED", "ID", "AGO"], rows)?;
    table::print_omitted(status.cancels, MAX_ROWS, "older cancel")
}
