//! Seeing and steering the fleet, for the commands and the console alike.

use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use super::Client;
use crate::broker::{BrokerError, Depth};
use crate::error::{Error, ErrorKind};
use crate::job::MAX_MESSAGE_ID;
use crate::store::{Cancel, ListedLock, MAX_CANCELS, Order, Ordered, Report, Standing};

const CANCELS_LISTED: isize = 100;
/// A status tells of a silent broker, and does not wait it out.
const DEPTH_PATIENCE: Duration = Duration::from_secs(8);
/// Long enough for a replica that has just died to drop off the list.
const OBEDIENCE_PATIENCE: Duration = Duration::from_secs(6);
const OBEDIENCE_POLL: Duration = Duration::from_millis(100);

/// The fleet at one moment. What a server that is down cannot tell is left out.
#[derive(Serialize)]
pub(crate) struct FleetStatus {
    pub namespace: String,
    /// Without Redis, replicas do not report and take no orders.
    pub uses_redis: bool,
    pub redis_error: Option<String>,
    pub amqp_error: Option<String>,
    pub replicas: Vec<Report>,
    pub queues: Vec<QueueStatus>,
    pub cancels: u64,
    /// Newest first.
    pub latest_cancels: Vec<Cancel>,
}

#[derive(Serialize)]
pub(crate) struct QueueStatus {
    pub name: String,
    pub jobs: Vec<String>,
    /// Unknown while Redis is down.
    pub paused: Option<bool>,
    #[serde(flatten)]
    pub depth: Option<Depth>,
}

/// What came of a pause or a resume.
#[derive(Serialize)]
pub(crate) struct Steered {
    /// False if the queue was so already.
    pub changed: bool,
    /// The replicas that work on the queue, and how many of them have yet to follow.
    pub replicas: usize,
    pub lagging: usize,
}

impl Client {
    /// See [`Broker::depth`](crate::broker::Broker::depth) for `thorough`.
    pub(crate) async fn status(&self, thorough: bool) -> FleetStatus {
        let config = self.config();
        let names: Vec<_> = config.work_queues().map(|(name, _)| name).collect();
        let depths = async {
            let depths = try_join_all(names.iter().map(|name| self.broker().depth(name, thorough)));
            timeout(DEPTH_PATIENCE, depths).await.unwrap_or(Err(BrokerError::Silent))
        };
        let (depths, notes) = tokio::join!(depths, self.read_notes());
        let queues = names.iter().enumerate().map(|(index, &name)| QueueStatus {
            name: name.clone(),
            jobs: config.jobs_of(name).map(|(job, _)| job.clone()).collect(),
            paused: notes.as_ref().ok().map(|(_, standing)| standing.paused.contains(name)),
            depth: depths.as_ref().ok().map(|depths| depths[index]),
        });
        let queues = queues.collect();
        let redis_error = notes.as_ref().err().map(Error::to_string);
        let (replicas, standing) = notes.unwrap_or_default();
        FleetStatus {
            namespace: config.namespace.clone(),
            uses_redis: config.redis.is_some(),
            redis_error,
            amqp_error: depths.err().map(|error| error.to_string()),
            replicas,
            queues,
            cancels: standing.cancels,
            latest_cancels: standing.latest_cancels,
        }
    }

    async fn read_notes(&self) -> Result<(Vec<Report>, Standing), Error> {
        if self.config().redis.is_none() {
            return Ok(Default::default());
        }
        let store = self.store().await?;
        Ok(tokio::try_join!(store.reports(), store.standing(CANCELS_LISTED))?)
    }

    /// The locks whose keys start with `prefix`, most contended first.
    pub(crate) async fn locks(&self, prefix: &str) -> Result<Vec<ListedLock>, Error> {
        let mut locks = self.store().await?.list_locks().await?;
        locks.retain(|lock| lock.key.starts_with(prefix));
        Ok(locks)
    }

    /// Pauses or resumes a queue, and waits a little for every replica to say that it has.
    pub(crate) async fn set_paused(&self, queue: &str, paused: bool) -> Result<Steered, Error> {
        self.check_queue(queue)?;
        let store = self.store().await?;
        let order = if paused { Order::Pause { queue } } else { Order::Resume { queue } };
        let changed = store.order(order).await? == Ordered::Changed;
        let deadline = Instant::now() + OBEDIENCE_PATIENCE;
        loop {
            let reports = store.reports().await?;
            let working = reports.iter().filter(|report| !report.draining);
            let states: Vec<_> = working.filter_map(|report| report.paused.get(queue)).collect();
            let lagging = states.iter().filter(|&&&state| state != paused).count();
            if lagging == 0 || Instant::now() >= deadline {
                return Ok(Steered { changed, replicas: states.len(), lagging });
            }
            sleep(OBEDIENCE_POLL).await;
        }
    }

    /// Cancels a job, or takes that back. Returns false if it was so already.
    pub(crate) async fn set_cancelled(
        &self,
        job: &str,
        id: &str,
        cancelled: bool,
    ) -> Result<bool, Error> {
        self.job_config(job)?;
        let longest = self.config().bounds.key_length.0.max(MAX_MESSAGE_ID);
        if !(1..=longest).contains(&id.len()) {
            return Err(Error::invalid(format!("a job's id has from 1 to {longest} bytes")));
        }
        let order = if cancelled { Order::Cancel { job, id } } else { Order::Uncancel { job, id } };
        match self.store().await?.order(order).await? {
            Ordered::TooManyCancels => Err(Error::new(
                ErrorKind::Other,
                format!(
                    "{MAX_CANCELS} cancels stand already, which is the most; `status` lists the \
                     latest, and `cancel --undo` takes one back"
                ),
            )),
            ordered => Ok(ordered == Ordered::Changed),
        }
    }

    pub(super) fn check_queue(&self, name: &str) -> Result<(), Error> {
        let known: Vec<_> = self.config().work_queues().map(|(name, _)| name.as_str()).collect();
        if known.contains(&name) {
            return Ok(());
        }
        let known = known.join(", ");
        Err(Error::invalid(format!(
            "no job has the queue {name:?}; the config's queues are: {known}"
        )))
    }
}
