//! What is wrong with the fleet, in the words of the manual's "By symptom".

use super::fleet::{FleetStatus, QueueStatus};
use crate::store::Report;

/// Pools that are full and start nothing for this long are stuck, or too small.
const STUCK_MS: u64 = 10_000;

impl FleetStatus {
    /// The gravest first.
    pub(super) fn problems(&self) -> Vec<String> {
        let mut found: Vec<_> = self.amqp_error.iter().chain(&self.redis_error).cloned().collect();
        found.extend(self.state_lost.iter().map(|loss| format!("{loss}.")));
        if self.uses_redis && self.redis_error.is_none() && self.replicas.is_empty() {
            found.push("No replica is running.".to_owned());
        }
        found.extend(self.lost_replicas.iter().map(|lost| {
        let (name, seconds) = (&lost.name, lost.silent_ms / 1000);
        format!("The replica {name} has been silent for {seconds}s: it died, is frozen, or lost Redis.")
    }));
        let working: Vec<_> = self.replicas.iter().filter(|replica| !replica.draining).collect();
        found.extend(working.iter().filter_map(|replica| {
            // A loss is the fleet's trouble, and has been told once.
            let own = replica.troubles.iter().filter(|it| Some(*it) != self.state_lost.as_ref());
            let own = own.map(String::as_str).collect::<Vec<_>>().join("; ");
            (!own.is_empty())
                .then(|| format!("The replica {} is not ready: {own}.", replica.name()))
        }));
        found.extend(stuck_pools(&working));
        for job in self.queues.iter().flat_map(|queue| &queue.jobs) {
            let is_down =
                |replica: &&&Report| replica.jobs.get(job).is_some_and(|it| it.handler_down);
            if let Some(replica) = working.iter().find(is_down) {
                found.push(format!("The handler of {job} is down on {}.", replica.name()));
            }
        }
        found.extend(self.queues.iter().filter_map(queue_problem));
        found
    }
}

fn stuck_pools(replicas: &[&Report]) -> Option<String> {
    let is_full = |replica: &&Report| replica.total(|job| job.running) >= replica.slots as u64;
    let since = replicas.iter().map(|replica| replica.youngest_run_ms).min()?;
    (replicas.iter().all(is_full) && since >= STUCK_MS).then(|| {
        format!(
            "Every pool is full, and no job has started for {}s: jobs hang, or there are too few slots.",
            since / 1000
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
