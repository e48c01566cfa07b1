//! Collects the fleet's status from RabbitMQ, Redis and the databases, for `leasehold status` and the console.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::timeout;

use super::Client;
use super::order::OrderStatus;
use super::outbox::OutboxStatus;
use super::tenants::{TenantStatus, busiest_tenants};
use crate::broker::{BrokerError, QueueDepth};
use crate::config::ScheduleConfig;
use crate::error::{Error, ErrorKind};
use crate::store::{ActiveControls, Cancel, LostReplica, Report};

const MAX_CANCELS_LISTED: isize = 100;

/// The fleet at one moment. If a server is down, the facts that come from it are left out.
#[derive(Serialize)]
pub(crate) struct FleetStatus {
    pub namespace: String,
    /// Without Redis, replicas do not report, and cannot be told to pause or cancel.
    pub uses_redis: bool,
    pub redis_error: Option<String>,
    pub amqp_error: Option<String>,
    /// The reason why jobs with keys wait, if Redis has lost data.
    pub state_lost: Option<String>,
    /// The number of Redis servers that have each commit before its ack. This is the lowest number
    /// that any replica reports, ignoring the 0 of a replica with no connection to Redis.
    pub redis_copies: Option<u32>,
    pub replicas: Vec<Report>,
    /// The replicas that have recently stopped reporting without a clean shutdown.
    pub lost_replicas: Vec<LostReplica>,
    pub queues: Vec<QueueStatus>,
    pub schedules: Vec<ScheduleStatus>,
    /// The outbox of each of the config's databases.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outboxes: Vec<OutboxStatus>,
    /// The number of cancels in force.
    pub cancels: u64,
    /// The most recent cancels, newest first.
    pub latest_cancels: Vec<Cancel>,
    /// A sentence for each problem, the most serious first.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct QueueStatus {
    pub name: String,
    pub jobs: Vec<String>,
    /// Whether the queue is paused, or `None` while Redis is down.
    pub paused: Option<bool>,
    #[serde(flatten)]
    pub depth: Option<QueueDepth>,
    /// With `fair_by`, the tenants that have the most jobs waiting, the most first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tenants: Vec<TenantStatus>,
    /// The status of an ordered queue. It is `None` for other queues, and while Redis is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<OrderStatus>,
}

/// A schedule's status. Its times are in RFC 3339, in the schedule's time zone.
#[derive(Serialize)]
pub(crate) struct ScheduleStatus {
    pub name: String,
    pub job: String,
    pub cron: String,
    /// When the schedule last fired, or `None` if it never has or Redis is down.
    pub last: Option<String>,
    pub next: Option<String>,
}

impl Client {
    /// Reads the status. A server that does not answer within `time_limit` is reported as an error
    /// in it. `own_report` replaces the replicas' reports if Redis cannot give them.
    /// `find_unknown_delay_queues` also counts those that other processes have added.
    pub(crate) async fn status(
        &self,
        find_unknown_delay_queues: bool,
        time_limit: Duration,
        own_report: Option<Report>,
    ) -> FleetStatus {
        let config = self.config();
        let names: Vec<_> = config.work_queues().map(|(name, _)| name).collect();
        let depths = async {
            let depths = try_join_all(
                names.iter().map(|name| self.broker().depth(name, find_unknown_delay_queues)),
            );
            timeout(time_limit, depths).await.unwrap_or(Err(BrokerError::TimedOut))
        };
        let order = join_all(names.iter().map(|name| timeout(time_limit, self.order_status(name))));
        let schedules =
            config.schedules.iter().map(|(name, each)| self.schedule_status(name, each));
        let (depths, from_redis, order, schedules, outboxes) = tokio::join!(
            depths,
            timeout(time_limit, self.read_redis_status()),
            order,
            timeout(time_limit, join_all(schedules)),
            Box::pin(self.outbox_statuses(time_limit))
        );
        let timed_out = |_| Err(Error::new(ErrorKind::Unavailable, "Redis did not answer in time"));
        let from_redis = from_redis.unwrap_or_else(timed_out);
        let redis_error = from_redis.as_ref().err().map(Error::to_string);
        let (mut replicas, lost_replicas, controls) = from_redis.unwrap_or_default();
        replicas.extend(own_report.filter(|_| config.redis.is_none() || redis_error.is_some()));
        let mut queues = Vec::new();
        for (index, (name, order)) in names.into_iter().zip(order).enumerate() {
            queues.push(QueueStatus {
                name: name.clone(),
                jobs: config.jobs_of(name).map(|(job, _)| job.clone()).collect(),
                paused: redis_error.is_none().then(|| controls.paused.contains(name)),
                depth: depths.as_ref().ok().map(|depths| depths[index]),
                tenants: busiest_tenants(name, &replicas),
                order: order.ok().and_then(Result::ok),
            });
        }
        let copies = replicas.iter().map(|replica| replica.redis_copies);
        let status = FleetStatus {
            namespace: config.namespace.clone(),
            uses_redis: config.redis.is_some(),
            // The store exists once something has used Redis, and has learned of any loss from Redis's replies.
            state_lost: self.0.store.get().and_then(|store| store.loss()),
            redis_copies: copies.filter(|&count| count > 0).min(),
            redis_error,
            amqp_error: depths.err().map(|error| error.to_string()),
            replicas,
            lost_replicas,
            queues,
            schedules: schedules.unwrap_or_default(),
            outboxes,
            cancels: controls.cancels,
            latest_cancels: controls.latest_cancels,
            problems: Vec::new(),
        };
        FleetStatus { problems: status.problems(config), ..status }
    }

    async fn schedule_status(&self, name: &str, schedule: &ScheduleConfig) -> ScheduleStatus {
        let last = async { self.store().await.ok()?.last_tick(name, schedule).await.ok()? };
        let next = schedule.next_after(Timestamp::now());
        ScheduleStatus {
            name: name.to_owned(),
            job: schedule.job.clone(),
            cron: schedule.cron.to_string(),
            last: last.await.map(|last| schedule.format_time(last)),
            next: next.map(|next| schedule.format_time(next.timestamp())),
        }
    }

    /// Reads the live replicas' reports, the lost replicas, and the pauses and cancels in force.
    async fn read_redis_status(
        &self,
    ) -> Result<(Vec<Report>, Vec<LostReplica>, ActiveControls), Error> {
        if self.config().redis.is_none() {
            return Ok(Default::default());
        }
        let store = self.store().await?;
        Ok(tokio::try_join!(
            store.reports(),
            store.lost_replicas(),
            store.active_controls(MAX_CANCELS_LISTED)
        )?)
    }
}
