//! Shows what waits in the outboxes of the config's databases, for `status` and for the search for a job.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::timeout;

use super::Client;
use crate::broker::RelayedMessage;
use crate::database::{Database, DatabaseError, DestinationStatus, MAX_COUNTED, OutboxRow};
use crate::decode::{DecodedJob, route_and_decode};
use crate::job::Destination;

/// What waits in the outbox of one database.
#[derive(Serialize)]
pub(crate) struct OutboxStatus {
    pub database: String,
    /// Why the outbox could not be read.
    pub error: Option<String>,
    pub waiting: Vec<DestinationStatus>,
}

/// A job's message that has not been sent to the broker yet.
#[derive(Serialize)]
pub(crate) struct UnsentJob {
    pub database: String,
    pub age_ms: u64,
    /// Why a replica has not sent it.
    pub error: Option<String>,
}

impl Client {
    pub(super) async fn outbox_statuses(&self, time_limit: Duration) -> Vec<OutboxStatus> {
        let statuses = self.databases().iter().map(|(name, database)| async move {
            let timed_out = |_| Err(DatabaseError::Unavailable("it did not answer in time".into()));
            let waiting =
                timeout(time_limit, database.outbox().status()).await.unwrap_or_else(timed_out);
            let error = waiting.as_ref().err().map(|error| error.describe(name));
            OutboxStatus { database: name.clone(), error, waiting: waiting.unwrap_or_default() }
        });
        join_all(statuses).await
    }

    /// Returns the job's messages in all outboxes, and a description of each part that could not be searched.
    pub(super) async fn find_unsent(
        &self,
        jobs: &[&str],
        id: &str,
    ) -> (Vec<UnsentJob>, Vec<String>) {
        let (mut found, mut unsearched) = (Vec::new(), Vec::new());
        let config = self.config();
        let names = jobs.iter().flat_map(|job| config.names_of(job)).map(str::to_owned);
        let queues: BTreeSet<_> = jobs.iter().map(|&job| config.jobs[job].queue.clone()).collect();
        let destinations: Vec<_> =
            names.map(Destination::Job).chain(queues.into_iter().map(Destination::Queue)).collect();
        for (name, database) in self.databases() {
            let mut on_row = |row: OutboxRow| {
                if self.is_row_of(&row, jobs, id) {
                    let age_ms = row.created_at.elapsed().unwrap_or_default().as_millis() as u64;
                    found.push(UnsentJob { database: name.clone(), age_ms, error: row.error });
                }
            };
            match read_rows(database, &destinations, &mut on_row).await {
                Ok(true) => {}
                Ok(false) => unsearched
                    .push(format!("the outbox of {name:?}, past its first {MAX_COUNTED} messages")),
                Err(error) => unsearched.push(format!("an outbox, as {}", error.describe(name))),
            }
        }
        (found, unsearched)
    }

    /// A sender knows only the message id, and an operator may know only the id that the job's template gives.
    fn is_row_of(&self, row: &OutboxRow, jobs: &[&str], id: &str) -> bool {
        let Ok(message) = &row.message else { return false };
        let relayed = RelayedMessage { config: self.config(), message, lineage: None };
        let Some((queue, received)) = relayed.queue().zip(relayed.as_received()) else {
            return false;
        };
        // The message has not been on the wire, so its headers have no size there.
        let header_bytes = 0;
        let (taken_by, decoded) = route_and_decode(self.config(), queue, &received, header_bytes);
        let has_id = |job: DecodedJob| &*job.id == id || job.task_id.as_deref() == Some(id);
        taken_by.is_some_and(|job| jobs.contains(&job))
            && (message.id == id || decoded.is_ok_and(has_id))
    }
}

/// Passes each row of these destinations to `on_row`. Returns false if there are too many to read them all.
async fn read_rows(
    database: &Database,
    destinations: &[Destination],
    on_row: &mut (impl FnMut(OutboxRow) + Send),
) -> Result<bool, DatabaseError> {
    let mut count = 0;
    for destination in destinations {
        let mut after = 0;
        while let rows = database.outbox().read(destination, after).await?
            && let Some(last) = rows.last()
        {
            if count >= MAX_COUNTED {
                return Ok(false);
            }
            (after, count) = (last.number, count + rows.len() as u64);
            rows.into_iter().for_each(&mut *on_row);
        }
    }
    Ok(true)
}
