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
use crate::database::{DatabaseError, OutboxFilter, RelayIdentity};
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
    identity: RelayIdentity,
    targets: Targets,
    polls_quickly: bool,
}

/// Sends the messages in the outbox of one database, until the replica drains.
pub(super) async fn keep_relaying(shared: Arc<Shared>, session: Arc<DatabaseSession>) {
    let mut relay = Relay::new(shared.clone(), session.clone());
    let (mut backoff, mut has_warned) = (Backoff::reconnecting(), false);
    while !shared.draining.is_cancelled() {
        let pause = match relay.send_what_waits().await {
            Ok(pause) => {
                if std::mem::take(&mut has_warned) {
                    info!("the outbox of the database {:?} is relayed again", session.name);
                }
                backoff = Backoff::reconnecting();
                pause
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
    let mut known = Vec::new();
    for (name, job) in &config.jobs {
        for name in config.names_of(name) {
            known.push((Destination::Job(name.to_owned()).to_string(), job.queue.clone()));
        }
    }
    known
}

impl Relay {
    fn new(shared: Arc<Shared>, session: Arc<DatabaseSession>) -> Self {
        let jobs = known_jobs(&shared.config());
        let names: Vec<_> = jobs.iter().map(|(destination, _)| destination.as_bytes()).collect();
        let identity = RelayIdentity { name: random_id(), known_jobs: digest(&names) };
        Self { shared, session, jobs, identity, targets: Targets::default(), polls_quickly: false }
    }

    /// Runs a round if any row waits, and more for as long as there is a backlog. Returns the pause before the next poll.
    async fn send_what_waits(&mut self) -> Result<Duration, RelayError> {
        // The session has said why a database is down, and finds out when it is up.
        if !self.session.database.is_up() {
            return Ok(QUICK_POLL);
        }
        let (mut filter, began) = (self.next_filter(), Instant::now());
        let (has_rows, last_relay) = self.session.database.outbox().poll(&filter).await?;
        // A poll is slow while an old transaction keeps the deleted rows from being cleaned away.
        let least_pause = (began.elapsed() * 4).min(SLOW_POLL);
        let own = &self.identity;
        if last_relay.is_some_and(|last| last.name != own.name && last.known_jobs == own.known_jobs)
        {
            self.polls_quickly = false;
        }
        while has_rows && !self.shared.draining.is_cancelled() {
            let taken = self.run_round(&filter).await?;
            self.polls_quickly |= taken > 0;
            if taken < BACKLOG_ROWS {
                break;
            }
            filter = self.next_filter();
        }
        Ok(if self.polls_quickly { QUICK_POLL.max(least_pause) } else { SLOW_POLL })
    }

    /// A job waits if its queue does, so that the jobs of one queue keep their order.
    fn next_filter(&mut self) -> OutboxFilter {
        let mut skipped = Vec::new();
        for target in self.targets.leave_out(Instant::now()) {
            skipped.push(target.to_string());
            let Destination::Queue(waiting) = target else { continue };
            let of_queue = self.jobs.iter().filter(|(_, queue)| queue == waiting);
            skipped.extend(of_queue.map(|(destination, _)| destination.clone()));
        }
        let jobs = self.jobs.iter().map(|(destination, _)| destination.clone());
        OutboxFilter { jobs: jobs.collect(), skipped }
    }
}
