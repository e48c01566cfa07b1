//! The *relay* sends the messages that applications have left in a database's outbox to the broker.
//!
//! Every replica has a relay for each database, and they take turns: a *round* takes the oldest rows under a lease,
//! publishes them, and deletes them. This file decides when a round begins. `round` carries one out, and `targets`
//! remembers which queues and exchanges take messages.

mod round;
mod targets;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::database::session::DatabaseSession;
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::BrokerError;
use crate::config::Config;
use crate::database::{DatabaseError, OutboxFilter};
use crate::job::{Destination, digest, random_id};
use targets::Targets;

/// The outbox is polled, because `LISTEN` does not work through a pooler in transaction mode, and `NOTIFY` makes the
/// commits of all senders wait for each other. Of the replicas that know the same jobs, the one that has sent last polls
/// this often.
const QUICK_POLL: Duration = Duration::from_millis(25);
/// The other replicas poll this often, so that a large fleet costs the database little more than a small one.
const SLOW_POLL: Duration = Duration::from_millis(500);
/// A round of this many rows is followed by the next at once. After a smaller one the relay waits for its next poll, so
/// that the rows of a steady load share rounds.
const BACKLOG_ROWS: usize = 200;

#[derive(Debug, thiserror::Error)]
enum RelayError {
    #[error("it {0}")]
    Database(#[from] DatabaseError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

struct Relay {
    shared: Arc<Shared>,
    session: Arc<DatabaseSession>,
    /// The destinations of the jobs that this replica knows, each with that job's queue.
    jobs: Vec<(String, String)>,
    /// A digest of `jobs`, a space, and a random text.
    name: String,
    targets: Targets,
    polls_quickly: bool,
}

/// Sends the messages in the outbox of one database, until the replica drains.
pub(super) async fn keep_relaying(shared: Arc<Shared>, session: Arc<DatabaseSession>) {
    let mut relay = Relay::new(shared.clone(), session.clone());
    let (mut backoff, mut has_warned) = (Backoff::reconnecting(), false);
    while !shared.draining.is_cancelled() {
        let pause = match relay.send_what_waits().await {
            Ok(()) => {
                if std::mem::take(&mut has_warned) {
                    info!("the outbox of the database {:?} is relayed again", session.name);
                }
                backoff = Backoff::reconnecting();
                if relay.polls_quickly { QUICK_POLL } else { SLOW_POLL }
            }
            Err(error) => {
                if backoff.is_worth_a_warning() {
                    warn!(
                        "messages wait in the outbox of the database {:?}: {error}",
                        session.name
                    );
                    has_warned = true;
                }
                backoff.next()
            }
        };
        shared.draining.run_until_cancelled(sleep(pause)).await;
    }
}

fn known_jobs(config: &Config) -> Vec<(String, String)> {
    let of_job = |(name, job): (_, _)| {
        let destinations = config.names_of(name).map(|it| Destination::Job(it.to_owned()));
        destinations.map(move |it| (it.to_string(), String::clone(job)))
    };
    config.jobs.iter().map(|(name, job)| (name.as_str(), &job.queue)).flat_map(of_job).collect()
}

impl Relay {
    fn new(shared: Arc<Shared>, session: Arc<DatabaseSession>) -> Self {
        let jobs = known_jobs(&shared.config());
        let names: Vec<_> = jobs.iter().map(|(destination, _)| destination.as_bytes()).collect();
        let name = format!("{} {}", digest(&names), random_id());
        Self { shared, session, jobs, name, targets: Targets::default(), polls_quickly: false }
    }

    /// Runs a round if any row waits, and more for as long as there is a backlog.
    async fn send_what_waits(&mut self) -> Result<(), RelayError> {
        // The session has said why a database is down, and finds out when it is up.
        if !self.session.database.is_up() {
            return Ok(());
        }
        let (has_rows, last_relay) = self.session.database.outbox().poll(&self.filter()).await?;
        if last_relay.is_some_and(|last| last != self.name && self.knows_same_jobs_as(&last)) {
            self.polls_quickly = false;
        }
        let mut has_backlog = has_rows;
        while has_backlog && !self.shared.draining.is_cancelled() {
            let taken = self.run_round().await?;
            self.polls_quickly |= taken > 0;
            has_backlog = taken >= BACKLOG_ROWS;
        }
        Ok(())
    }

    fn knows_same_jobs_as(&self, other_relay: &str) -> bool {
        other_relay.split(' ').next() == self.name.split(' ').next()
    }

    /// A job waits if its queue does, so that the jobs of one queue keep their order.
    fn filter(&self) -> OutboxFilter {
        let mut skipped = Vec::new();
        for target in self.targets.waiting(Instant::now()) {
            skipped.push(target.to_string());
            let Destination::Queue(waiting) = target else { continue };
            let of_queue = self.jobs.iter().filter(|(_, queue)| queue == waiting);
            skipped.extend(of_queue.map(|(destination, _)| destination.clone()));
        }
        let jobs = self.jobs.iter().map(|(destination, _)| destination.clone());
        OutboxFilter { jobs: jobs.collect(), skipped }
    }
}
