//! Using a fleet from outside it: enqueuing jobs, state, locks. The commands are built on this.

mod dead;
mod enqueue;
mod fleet;
mod lock;
mod state;

use std::sync::{Arc, OnceLock};

pub(crate) use dead::{Obituary, Pass, Progress, Selection};
pub use enqueue::Submission;
pub(crate) use fleet::{FleetStatus, Steered};
pub use lock::{Lock, LockGuard};

use crate::broker::Broker;
use crate::config::{Config, JobConfig};
use crate::error::Error;
use crate::store::Store;

/// A handle on the servers and the namespace of a [`Config`]. It connects when first used, and
/// clones share the connections.
///
/// ```no_run
/// # async fn example() -> Result<(), leasehold::Error> {
/// let client = leasehold::Client::new(leasehold::Config::load("leasehold.toml")?);
/// let id = client.job("greet", &"Ada")?.enqueue().await?;
/// let balance: Option<i64> = client.state("account:a").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    config: Config,
    broker: Broker,
    store: OnceLock<Store>,
}

impl Client {
    /// A client with the same config as the daemons.
    pub fn new(config: Config) -> Self {
        crate::tls::install_provider();
        Self(Arc::new(Inner { broker: Broker::new(&config), store: OnceLock::new(), config }))
    }

    /// Sends what is pending, such as the release of a dropped lock, and closes the connection to RabbitMQ.
    pub async fn close(self) {
        if let Some(store) = self.0.store.get() {
            store.flush().await;
        }
        self.0.broker.close().await;
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn broker(&self) -> &Broker {
        &self.0.broker
    }

    /// Fails if the config has no Redis, or Redis does not answer.
    pub(crate) async fn store(&self) -> Result<&Store, Error> {
        let config = self.config();
        let redis = config.redis.as_ref().ok_or_else(|| {
            Error::invalid("this needs Redis, and the config has none; set redis.url")
        })?;
        let store = self.0.store.get_or_init(|| Store::open(&config.namespace, redis));
        store.check().await?;
        Ok(store)
    }

    pub(crate) fn job_config(&self, name: &str) -> Result<&JobConfig, Error> {
        let jobs = &self.config().jobs;
        let known = || jobs.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        jobs.get(name).ok_or_else(|| {
            Error::invalid(format!(
                "the config has no job named {name:?}; its jobs are: {}",
                known()
            ))
        })
    }
}
