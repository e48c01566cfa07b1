//! The Prometheus metrics. Every series is made here, from the config, so no message can add one.
//! The help text at a metric's registration says what its field means.

use std::collections::HashMap;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntGauge, Opts, Registry, Result, TextEncoder,
};

use super::log_queue;
use crate::config::Config;

/// The histograms' buckets in seconds, from a lock's round trip to an hour-long job.
const BUCKETS: [f64; 16] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0,
    3600.0,
];

/// How a delivery was settled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OutcomeLabel {
    Done,
    Duplicate,
    Retried,
    Dead,
    Deferred,
    Requeued,
    Cancelled,
    Superseded,
}

impl OutcomeLabel {
    /// The label of each variant, indexed by its discriminant.
    const NAMES: [&str; 8] =
        ["done", "duplicate", "retried", "dead", "deferred", "requeued", "cancelled", "superseded"];

    pub fn as_str(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

pub(crate) struct Metrics {
    registry: Registry,
    log_lines_dropped: IntCounter,

    pub jobs: HashMap<String, JobMetrics>,
    /// The outcomes of messages that no job takes. They count under an empty job name.
    pub unrouted: OutcomeCounters,
    pub queues: HashMap<String, QueueMetrics>,
    pub databases: HashMap<String, DatabaseMetrics>,
    pub pool_slots: IntGauge,
    pub held_bytes: IntGauge,
    pub draining: IntGauge,
    pub amqp_reconnects: IntCounter,
    pub redis: Option<RedisMetrics>,
    pub reloads_applied: IntCounter,
    pub reloads_invalid: IntCounter,
}

pub(crate) struct RedisMetrics {
    pub up: IntGauge,
    pub copies: IntGauge,
    pub state_lost: IntGauge,
    pub reconnects: IntCounter,
}

#[derive(Clone)]
pub(crate) struct OutcomeCounters(Vec<IntCounter>);

impl OutcomeCounters {
    pub fn count(&self, outcome: OutcomeLabel) {
        self.0[outcome as usize].inc();
    }

    pub fn totals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        OutcomeLabel::NAMES.into_iter().zip(self.0.iter().map(IntCounter::get))
    }
}

#[derive(Clone)]
pub(crate) struct JobMetrics {
    pub outcomes: OutcomeCounters,
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub handler_up: IntGauge,
    pub without_id: IntCounter,
    pub leases_lost: IntCounter,
    pub conflicts: IntCounter,
    pub duration: Histogram,
    pub queue_time: Histogram,
    pub lock_wait: Histogram,
    pub lock_hold: Histogram,
}

#[derive(Clone)]
pub(crate) struct QueueMetrics {
    pub consumer_up: IntGauge,
    pub paused: IntGauge,
    pub prefetch: IntGauge,
    pub unsettled: IntGauge,
    pub ready: IntGauge,
    pub delayed: IntGauge,
    pub dead: IntGauge,
    pub usable_slots_for_held: IntGauge,
    pub usable_slots_for_ready: IntGauge,
    pub order: Option<OrderMetrics>,
}

/// The metrics of a queue that has a sequencer. All but `is_sequencer` and `moves` are about the whole fleet.
#[derive(Clone)]
pub(crate) struct OrderMetrics {
    pub is_sequencer: IntGauge,
    pub running: IntGauge,
    /// The jobs that have their turn, but whose copies the broker does not take from the sequencer.
    pub blocked: IntGauge,
    pub halted: IntGauge,
    pub waiting: IntGauge,
    pub parked: IntGauge,
    pub oldest_turn: IntGauge,
    pub moves: IntCounter,
}

#[derive(Clone)]
pub(crate) struct DatabaseMetrics {
    pub up: IntGauge,
    pub claim_wait: Histogram,
    pub void_claims: IntCounter,
    pub busy_calls: IntCounter,
    pub swept_rows: IntCounter,
    pub outbox_messages: IntGauge,
    pub outbox_oldest: IntGauge,
    pub outbox_sent: IntCounter,
}

/// Registers series that share some labels.
#[derive(Clone)]
struct MetricFactory<'a> {
    registry: &'a Registry,
    labels: HashMap<String, String>,
}

impl MetricFactory<'_> {
    fn with(&self, label: &str, value: &str) -> Self {
        let mut factory = self.clone();
        factory.labels.insert(label.to_owned(), value.to_owned());
        factory
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).namespace("leasehold").const_labels(self.labels.clone())
    }

    fn register<M: Collector + Clone + 'static>(&self, metric: M) -> Result<M> {
        self.registry.register(Box::new(metric.clone())).map(|()| metric)
    }

    fn gauge(&self, name: &str, help: &str) -> Result<IntGauge> {
        self.register(IntGauge::with_opts(self.options(name, help))?)
    }

    fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        self.register(IntCounter::with_opts(self.options(name, help))?)
    }

    fn histogram(&self, name: &str, help: &str) -> Result<Histogram> {
        let options = HistogramOpts::from(self.options(name, help)).buckets(BUCKETS.into());
        self.register(Histogram::with_opts(options)?)
    }

    fn outcomes(&self) -> Result<OutcomeCounters> {
        let counter = |outcome| {
            self.with("outcome", outcome).counter("jobs_total", "Deliveries settled, by outcome.")
        };
        OutcomeLabel::NAMES.into_iter().map(counter).collect::<Result<_>>().map(OutcomeCounters)
    }

    fn job(&self) -> Result<JobMetrics> {
        Ok(JobMetrics {
            outcomes: self.outcomes()?,
            running: self.gauge("jobs_running", "Jobs that hold a slot.")?,
            waiting: self.gauge(
                "jobs_waiting",
                "Jobs held in this replica that wait for keys, a limit, a slot or an outage.",
            )?,
            handler_up: self
                .gauge("handler_up", "0 while the handler cannot be reached or started.")?,
            without_id: self.counter(
                "jobs_without_id_total",
                "Messages with no id, whose duplicates from a producer cannot be known.",
            )?,
            leases_lost: self.counter(
                "leases_lost_total",
                "Runs that lost their lease and committed nothing.",
            )?,
            conflicts: self.counter(
                "conflicts_total",
                "Optimistic runs repeated because a key changed or was held.",
            )?,
            duration: self.histogram("job_duration_seconds", "Time in the handler.")?,
            queue_time: self.histogram(
                "job_queue_seconds",
                "Time from when a job was due, or else received, to its start.",
            )?,
            lock_wait: self.histogram(
                "lock_wait_seconds",
                "Time from asking for a job's keys to their grant.",
            )?,
            lock_hold: self.histogram(
                "lock_hold_seconds",
                "Time from the grant of a job's keys to their release.",
            )?,
        })
    }

    fn database(&self) -> Result<DatabaseMetrics> {
        Ok(DatabaseMetrics {
            up: self.gauge("database_up", "1 while the database issues claims.")?,
            claim_wait: self
                .histogram("database_claim_seconds", "Time that a job waits for its claim.")?,
            void_claims: self.counter(
                "database_void_claims_total",
                "Runs repeated because their claim was overtaken or lost.",
            )?,
            busy_calls: self.counter(
                "database_busy_total",
                "Calls that had to wait for a handler's open transaction.",
            )?,
            swept_rows: self
                .counter("database_swept_rows_total", "Old rows that this replica deleted.")?,
            outbox_messages: self
                .gauge("outbox_messages", "Messages that wait in the database's outbox.")?,
            outbox_oldest: self.gauge(
                "outbox_oldest_seconds",
                "The age of the oldest message that waits in the database's outbox.",
            )?,
            outbox_sent: self.counter(
                "outbox_sent_total",
                "Messages that this replica has sent from the database's outbox.",
            )?,
        })
    }

    fn order(&self) -> Result<OrderMetrics> {
        let jobs = |state| {
            self.with("state", state).gauge("order_jobs", "Jobs that have a place in the order.")
        };
        Ok(OrderMetrics {
            is_sequencer: self
                .gauge("order_sequencer", "1 while this replica is the queue's sequencer.")?,
            running: jobs("running")?,
            blocked: jobs("blocked")?,
            halted: jobs("halted")?,
            waiting: jobs("waiting")?,
            parked: jobs("parked")?,
            moves: self.counter(
                "order_moves_total",
                "Copies that the sequencer has made of jobs that go on waiting for their turn.",
            )?,
            oldest_turn: self.gauge(
                "order_oldest_turn_seconds",
                "For how long the oldest job that is not halted has had its turn.",
            )?,
        })
    }

    fn queue(&self, is_sequenced: bool) -> Result<QueueMetrics> {
        let messages = |state| {
            self.with("state", state)
                .gauge("queue_messages", "Messages in the broker that no replica holds.")
        };
        let usable_slots = |jobs| {
            self.with("jobs", jobs)
                .gauge("usable_slots", "Slots that the queue's jobs could use now.")
        };
        Ok(QueueMetrics {
            usable_slots_for_held: usable_slots("held")?,
            usable_slots_for_ready: usable_slots("ready")?,
            consumer_up: self.gauge(
                "consumer_up",
                "1 while this replica consumes the queue, or is connected and paused.",
            )?,
            paused: self.gauge("queue_paused", "1 while the operator has paused the queue.")?,
            prefetch: self
                .gauge("queue_prefetch", "Deliveries that this replica takes at once.")?,
            unsettled: self.gauge(
                "jobs_unsettled",
                "Jobs held up because RabbitMQ has not taken their copy or follow-ups.",
            )?,
            ready: messages("ready")?,
            delayed: messages("delayed")?,
            dead: messages("dead")?,
            order: is_sequenced.then(|| self.order()).transpose()?,
        })
    }
}

impl Metrics {
    pub fn new(config: &Config) -> Result<Self> {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;

        let all = MetricFactory { registry: &registry, labels: HashMap::new() };
        all.with("version", env!("CARGO_PKG_VERSION")).gauge("build_info", "Always 1.")?.set(1);
        let reconnects = |server| {
            all.with("server", server).counter("reconnects_total", "Connections that were lost.")
        };
        let reloads = |result| {
            all.with("result", result)
                .counter("config_reloads_total", "Changes of the config file.")
        };
        let redis = || -> Result<RedisMetrics> {
            Ok(RedisMetrics {
                up: all.gauge("redis_up", "1 while Redis grants locks.")?,
                copies: all.gauge(
                    "redis_copies",
                    "Redis servers that confirm a commit, the primary included.",
                )?,
                state_lost: all
                    .gauge("state_lost", "1 while jobs wait because Redis has lost data.")?,
                reconnects: reconnects("redis")?,
            })
        };
        let jobs =
            config.jobs.keys().map(|name| Ok((name.clone(), all.with("job_name", name).job()?)));
        let queues = config.work_queues().map(|(name, queue)| {
            Ok((name.clone(), all.with("queue", name).queue(queue.is_sequenced())?))
        });
        let databases = config
            .databases
            .keys()
            .map(|name| Ok((name.clone(), all.with("database", name).database()?)));
        Ok(Self {
            databases: databases.collect::<Result<_>>()?,
            jobs: jobs.collect::<Result<_>>()?,
            unrouted: all.with("job_name", "").outcomes()?,
            queues: queues.collect::<Result<_>>()?,
            pool_slots: all.gauge("pool_slots", "Jobs that may run at once in this replica.")?,
            held_bytes: all
                .gauge("held_bytes", "Bytes of the message bodies that this replica holds.")?,
            draining: all.gauge("draining", "1 once this replica has been told to stop.")?,
            amqp_reconnects: reconnects("amqp")?,
            redis: config.redis.is_some().then(redis).transpose()?,
            reloads_applied: reloads("applied")?,
            reloads_invalid: reloads("invalid")?,
            log_lines_dropped: all.counter(
                "log_lines_dropped_total",
                "Log lines that standard error did not take in time.",
            )?,
            registry: registry.clone(),
        })
    }

    /// All series, in Prometheus's text format.
    pub fn render(&self) -> Result<String> {
        let dropped = &self.log_lines_dropped;
        dropped.inc_by((log_queue::dropped() as u64).saturating_sub(dropped.get()));
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
