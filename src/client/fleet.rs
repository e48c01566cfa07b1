//! Seeing and steering the fleet, for the commands and the console alike.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};

use super::Client;
use super::order::OrderStatus;
use super::schedules::ScheduleStatus;
use super::whereabouts::await_answers;
use crate::broker::{BrokerError, Depth};
use crate::error::{Error, ErrorKind};
use crate::store::{Cancel, ListedLock, LostReplica, Order, Ordered, Report, Standing, Subject};

const CANCELS_LISTED: isize = 100;
/// Long enough for a replica that has just died to drop off the list.
const OBEDIENCE_TIMEOUT: Duration = Duration::from_secs(6);
const OBEDIENCE_POLL: Duration = Duration::from_millis(100);

/// The fleet at one moment. What a server that is down cannot tell is left out.
#[derive(Serialize)]
pub(crate) struct FleetStatus {
    pub namespace: String,
    /// Without Redis, replicas do not report and take no orders.
    pub uses_redis: bool,
    pub redis_error: Option<String>,
    pub amqp_error: Option<String>,
    /// Why jobs with keys wait, if Redis has lost data.
    pub state_lost: Option<String>,
    /// How many Redis servers have each commit before its ack, by the replica that knows of the fewest.
    pub redis_copies: Option<u32>,
    pub replicas: Vec<Report>,
    /// Those that have lately fallen silent without signing off.
    pub lost_replicas: Vec<LostReplica>,
    pub queues: Vec<QueueStatus>,
    pub schedules: Vec<ScheduleStatus>,
    pub cancels: u64,
    /// Newest first.
    pub latest_cancels: Vec<Cancel>,
    /// What is wrong, in sentences, the gravest first.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct QueueStatus {
    pub name: String,
    pub jobs: Vec<String>,
    /// Unknown while Redis is down.
    pub paused: Option<bool>,
    #[serde(flatten)]
    pub depth: Option<Depth>,
    /// For an ordered queue, unless Redis is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<OrderStatus>,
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
    /// See [`Broker::depth`](crate::broker::Broker::depth) for `thorough`. It tells of a server that is
    /// silent for longer than `patience`, and does not wait it out. `own` stands in for the replicas'
    /// reports where Redis cannot give them.
    pub(crate) async fn status(
        &self,
        thorough: bool,
        patience: Duration,
        own: Option<Report>,
    ) -> FleetStatus {
        let config = self.config();
        let names: Vec<_> = config.work_queues().map(|(name, _)| name).collect();
        let depths = async {
            let depths = try_join_all(names.iter().map(|name| self.broker().depth(name, thorough)));
            timeout(patience, depths).await.unwrap_or(Err(BrokerError::Silent))
        };
        let order = join_all(names.iter().map(|name| timeout(patience, self.order_status(name))));
        let (depths, notes, order, schedules) = tokio::join!(
            depths,
            timeout(patience, self.read_notes()),
            order,
            timeout(patience, self.schedules())
        );
        let silent = |_| Err(Error::new(ErrorKind::Unavailable, "Redis did not answer in time"));
        let notes = notes.unwrap_or_else(silent);
        let queues = names.iter().enumerate().map(|(index, &name)| QueueStatus {
            name: name.clone(),
            jobs: config.jobs_of(name).map(|(job, _)| job.clone()).collect(),
            paused: notes.as_ref().ok().map(|(.., standing)| standing.paused.contains(name)),
            depth: depths.as_ref().ok().map(|depths| depths[index]),
            order: order[index].iter().flatten().next().cloned(),
        });
        let queues = queues.collect();
        let redis_error = notes.as_ref().err().map(Error::to_string);
        let (mut replicas, lost_replicas, standing) = notes.unwrap_or_default();
        replicas.extend(own.filter(|_| config.redis.is_none() || redis_error.is_some()));
        let status = FleetStatus {
            namespace: config.namespace.clone(),
            uses_redis: config.redis.is_some(),
            state_lost: self.0.store.get().and_then(|store| store.loss()),
            redis_copies: replicas.iter().map(|it| it.redis_copies).filter(|&it| it > 0).min(),
            redis_error,
            amqp_error: depths.err().map(|error| error.to_string()),
            replicas,
            lost_replicas,
            queues,
            schedules: schedules.unwrap_or_default(),
            cancels: standing.cancels,
            latest_cancels: standing.latest_cancels,
            problems: Vec::new(),
        };
        FleetStatus { problems: status.problems(), ..status }
    }

    async fn read_notes(&self) -> Result<(Vec<Report>, Vec<LostReplica>, Standing), Error> {
        if self.config().redis.is_none() {
            return Ok(Default::default());
        }
        let store = self.store().await?;
        Ok(tokio::try_join!(
            store.reports(),
            store.lost_replicas(),
            store.standing(CANCELS_LISTED)
        )?)
    }

    /// The locks whose keys start with `prefix`, most contended first.
    pub(crate) async fn locks(&self, prefix: &str) -> Result<Vec<ListedLock>, Error> {
        let mut locks = self.store().await?.list_locks().await?;
        locks.retain(|lock| lock.key.starts_with(prefix));
        Ok(locks)
    }

    /// The lock of one key, with every job that waits for it in a replica.
    pub(crate) async fn whole_line(&self, key: &str) -> Result<Vec<ListedLock>, Error> {
        let store = self.store().await?;
        let question = store.post_question(Subject::Line(format!("lock:{key}"))).await?;
        store.order(Order::Answer).await?;
        let (mut reports, mut answers) = await_answers(store, &question).await?;
        for report in &mut reports {
            if let Some(answer) = answers.remove(&report.id) {
                report.lines = answer.lines;
            }
        }
        let mut locks = store.locks_with(&reports).await?;
        locks.retain(|lock| lock.key == key);
        Ok(locks)
    }

    /// Pauses or resumes a queue, and waits a little for every replica to say that it has.
    pub(crate) async fn set_paused(&self, queue: &str, paused: bool) -> Result<Steered, Error> {
        self.check_queue(queue)?;
        let store = self.store().await?;
        let order = if paused { Order::Pause { queue } } else { Order::Resume { queue } };
        let changed = store.order(order).await? == Ordered::Changed;
        let deadline = Instant::now() + OBEDIENCE_TIMEOUT;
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

    pub(super) fn check_queue(&self, name: &str) -> Result<(), Error> {
        self.config().require_jobs()?;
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
