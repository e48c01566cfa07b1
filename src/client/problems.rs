//! Derives a list of problems from the fleet's status. The sentences match the section "By symptom"
//! in docs/operating.md.

use super::status::{FleetStatus, QueueStatus};
use crate::config::Config;
use crate::store::Report;

/// Replicas whose slots are all taken, and that start nothing for this long, are stuck, or too small.
const STUCK_MS: u64 = 10_000;

impl FleetStatus {
    pub fn server_errors(&self) -> impl Iterator<Item = &String> {
        self.amqp_error.iter().chain(&self.redis_error)
    }

    /// Returns a sentence for each problem, the most serious first.
    pub(super) fn problems(&self, config: &Config) -> Vec<String> {
        let mut problems: Vec<_> = self.server_errors().cloned().collect();
        problems.extend(self.state_lost.iter().map(|loss| format!("{loss}.")));
        if self.uses_redis && self.redis_error.is_none() && self.replicas.is_empty() {
            problems.push("No replica is running.".to_owned());
        }
        for lost in &self.lost_replicas {
            let (name, seconds) = (&lost.name, lost.silent_ms / 1000);
            problems.push(format!(
                "The replica {name} has been silent for {seconds}s: it died, is frozen, or lost Redis."
            ));
        }
        let working: Vec<_> = self.replicas.iter().filter(|replica| !replica.draining).collect();
        for replica in &working {
            // A loss of data concerns the whole fleet, and is already listed above.
            let troubles = replica.troubles.iter().map(String::as_str);
            let own = troubles.filter(|&trouble| Some(trouble) != self.state_lost.as_deref());
            let own = own.collect::<Vec<_>>().join("; ");
            if !own.is_empty() {
                problems.push(format!("The replica {} is not ready: {own}.", replica.name()));
            }
        }
        problems.extend(stuck_pools(&working));
        for name in self.queues.iter().flat_map(|queue| &queue.jobs) {
            let is_down =
                |report: &Report| report.jobs.get(name).is_some_and(|job| job.handler_down);
            if let Some(replica) = working.iter().find(|replica| is_down(replica)) {
                problems.push(format!("The handler of {name} is down on {}.", replica.name()));
            }
        }
        problems.extend(self.queues.iter().filter_map(queue_problem));
        for outbox in &self.outboxes {
            problems.extend(
                outbox.error.iter().map(|it| format!("An outbox cannot be read, as {it}.")),
            );
            for waiting in &outbox.waiting {
                let is_known = |job: &str| self.is_known_job(job, config);
                problems.extend(waiting.trouble(is_known).map(|why| {
                    let (destination, database) =
                        (waiting.destination.describe(), &outbox.database);
                    format!("Messages for {destination} wait in the outbox of {database}: {why}.")
                }));
            }
        }
        problems
    }

    /// Whether a replica has the job. Reports list jobs only by their own names, and a fleet with no Redis has none.
    fn is_known_job(&self, name: &str, config: &Config) -> bool {
        let own_name = config.job_by_any_name(name).map(|(own_name, _)| own_name.as_str());
        let has_job = |replica: &Report| replica.jobs.contains_key(own_name.unwrap_or(name));
        if self.replicas.is_empty() {
            own_name.is_some()
        } else {
            self.replicas.iter().any(has_job)
        }
    }
}

fn stuck_pools(replicas: &[&Report]) -> Option<String> {
    let is_full = |replica: &&Report| replica.total(|job| job.running) >= replica.slots as u64;
    let since_last_start_ms = replicas.iter().map(|replica| replica.youngest_run_ms).min()?;
    (replicas.iter().all(is_full) && since_last_start_ms >= STUCK_MS).then(|| {
        format!(
            "Every pool is full, and no job has started for {}s: jobs hang, or there are too few slots.",
            since_last_start_ms / 1000
        )
    })
}

fn queue_problem(queue: &QueueStatus) -> Option<String> {
    let what = match (&queue.order, queue.depth) {
        _ if queue.paused == Some(true) => "is paused".to_owned(),
        (_, Some(depth)) if depth.consumers == 0 => "is not consumed".to_owned(),
        (Some(order), _) if order.summary.halted > 0 => {
            format!("has dead letters that halt their keys ({})", order.summary.halted)
        }
        _ => return None,
    };
    Some(format!("The queue {} {what}.", queue.name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::JobReport;

    fn replica(running: u64, youngest_run_ms: u64) -> Report {
        let jobs = [("job".to_owned(), JobReport { running, ..JobReport::default() })].into();
        Report { slots: 2, jobs, youngest_run_ms, ..Report::default() }
    }

    #[test]
    fn pools_are_stuck_only_if_all_are_full_and_none_starts_a_job() {
        let stuck = replica(2, 30_000);

        assert!(stuck_pools(&[&stuck, &replica(2, 12_000)]).unwrap().contains("for 12s"));
        assert_eq!(stuck_pools(&[&stuck, &replica(1, 30_000)]), None);
        assert_eq!(stuck_pools(&[&stuck, &replica(2, 50)]), None);
        assert_eq!(stuck_pools(&[]), None);
    }
}
