//! Running jobs. `intake` takes deliveries from a queue, and `path` tells what becomes of each.

mod commit;
mod decode;
mod gate;
mod guard;
mod intake;
mod lines;
mod path;
mod pool;
mod report;
mod roster;
mod run;
mod settle;
mod wait;
mod window;

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::{info, warn};

use crate::broker::Broker;
use crate::config::{Config, ConfigError};
use crate::handler::{Handler, Handlers};
use crate::store::{Orders, Store};
use crate::telemetry::{JobMetrics, Metrics, Tracer};
pub(crate) use commit::vet;
pub(crate) use decode::decode;
use guard::Guard;
use intake::Intake;
use pool::Pool;
use roster::Roster;
pub(crate) use run::STOP_GRACE;

/// After the drain's deadline: time to stop jobs and hand them back, then time to close. With
/// the process's own exit they stay under the 5 s that we promise.
const TO_HAND_BACK: Duration = Duration::from_millis(2800);
const TO_CLOSE: Duration = Duration::from_millis(1500);

/// All that the jobs of one name share.
struct Lane {
    /// Its place in the pool.
    index: usize,
    name: Arc<str>,
    handler: Handler,
    metrics: JobMetrics,
    warned_of_no_id: Once,
}

pub(crate) struct Worker {
    config: RwLock<Arc<Config>>,
    broker: Broker,
    store: Option<Store>,
    metrics: Metrics,
    tracer: Tracer,
    lanes: HashMap<String, Lane>,
    pool: Pool,
    guard: Guard,
    roster: Roster,
    /// `None` until they have been read, if there is a Redis to read them from.
    orders: watch::Sender<Option<Orders>>,
    started: Instant,
    deliveries: TaskTracker,
    /// The three stages of a drain: start no more jobs, stop those that run, close the consumers.
    draining: CancellationToken,
    halting: CancellationToken,
    closing: CancellationToken,
}

impl Worker {
    /// Starts the handlers, and connecting to Redis.
    pub fn new(
        config: Config,
        handlers: &Handlers,
        metrics: Metrics,
    ) -> Result<Arc<Self>, ConfigError> {
        let lanes = config.jobs.keys().enumerate().map(|(index, name)| {
            let handler = Handler::start(name, &config, handlers)?;
            Ok((
                name.clone(),
                Lane {
                    index,
                    name: name.as_str().into(),
                    handler,
                    metrics: metrics.jobs[name].clone(),
                    warned_of_no_id: Once::new(),
                },
            ))
        });
        let lanes = lanes.collect::<Result<_, _>>()?;
        let store = config.redis.as_ref().map(|redis| Store::open(&config.namespace, redis));
        Ok(Arc::new(Self {
            broker: Broker::new(&config),
            guard: Guard::new(store.clone(), &config.namespace),
            orders: watch::Sender::new(store.is_none().then(Orders::default)),
            store,
            metrics,
            tracer: Tracer::from_environment(),
            lanes,
            pool: Pool::new(&config),
            roster: Roster::default(),
            config: RwLock::new(Arc::new(config)),
            started: Instant::now(),
            deliveries: TaskTracker::new(),
            draining: CancellationToken::new(),
            halting: CancellationToken::new(),
            closing: CancellationToken::new(),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    /// Applies to deliveries from now on. It must have the jobs and queues of the old one.
    pub fn reconfigure(&self, config: Config) {
        self.pool.tune(&config);
        *self.config.write() = Arc::new(config);
    }

    pub fn store(&self) -> Option<&Store> {
        self.store.as_ref()
    }

    /// The metrics, with those that are only read on demand brought up to date.
    pub fn metrics(&self) -> &Metrics {
        let metrics = &self.metrics;
        metrics.pool_slots.set(self.config().pool.concurrency as i64);
        metrics.draining.set(self.draining.is_cancelled().into());
        for lane in self.lanes.values() {
            lane.metrics.handler_up.set(lane.handler.is_up().into());
        }
        if let (Some(store), Some((up, reconnects))) = (&self.store, &metrics.redis) {
            up.set(store.is_up().into());
            reconnects.inc_by(store.reconnects().saturating_sub(reconnects.get()));
        }
        metrics
    }

    /// Why this replica is not ready; nothing if it is.
    pub fn troubles(&self) -> Vec<String> {
        if self.draining.is_cancelled() {
            return vec!["draining".to_owned()];
        }
        let down = self.metrics.queues.iter().filter(|(_, queue)| queue.consumer_up.get() == 0);
        let redis = self
            .store
            .iter()
            .filter(|store| !store.is_up())
            .map(|_| "Redis is not available".to_owned());
        redis
            .chain(down.map(|(name, _)| format!("the queue {name:?} is not being consumed")))
            .collect()
    }

    /// Works until `stop`, then drains. `hurry` brings the drain's deadline forward to now.
    pub async fn run(self: &Arc<Self>, stop: &CancellationToken, hurry: &CancellationToken) {
        let config = self.config();
        let intakes: Vec<_> = config
            .work_queues()
            .map(|(queue, _)| AbortOnDropHandle::new(tokio::spawn(Intake::new(self, queue).run())))
            .collect();
        let reporting = AbortOnDropHandle::new(tokio::spawn(self.clone().report()));
        let _tuning = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_tuning()));
        stop.cancelled().await;

        self.drain(Instant::now() + *config.shutdown.drain, hurry).await;
        drop(reporting);
        self.closing.cancel();
        let closed = async {
            let handlers = join_all(self.lanes.values().map(|lane| lane.handler.shut_down()));
            tokio::join!(
                join_all(intakes),
                handlers,
                self.broker.close(),
                self.sign_off(),
                self.tracer.flush(TO_CLOSE)
            )
        };
        let _ = timeout(TO_CLOSE, closed).await;
        info!("stopped");
    }

    async fn drain(&self, deadline: Instant, hurry: &CancellationToken) {
        info!(running = self.roster.len(), "draining");
        self.draining.cancel();
        self.deliveries.close();
        if let Some(Ok(())) =
            hurry.run_until_cancelled(timeout_at(deadline, self.deliveries.wait())).await
        {
            return;
        }
        warn!(
            running = self.roster.len(),
            "the drain is over; stopping the jobs that still run and handing them back"
        );
        self.halting.cancel();
        let _ = timeout(TO_HAND_BACK, self.deliveries.wait()).await;
    }

    async fn keep_tuning(self: Arc<Self>) {
        loop {
            tokio::time::sleep(pool::TUNING_PERIOD).await;
            self.pool.tune(&self.config());
        }
    }

    async fn sign_off(&self) {
        if let Some(store) = &self.store {
            store.flush().await;
            let _ = store.sign_off().await;
        }
    }
}
