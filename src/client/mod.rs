//! Using a fleet from outside it: enqueuing jobs, state, locks. The commands are built on this.

mod backup;
mod cancel;
mod enqueue;
mod fleet;
mod letters;
mod lock;
mod order;
mod problems;
mod schedules;
mod state;
mod whereabouts;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub(crate) use backup::Imported;
pub use enqueue::Submission;
pub(crate) use fleet::{FleetStatus, Steered};
pub(crate) use letters::{Action, Body, LetterSummary, Listing, Mended, Progress, Selection};
pub(crate) use lock::this_process;
pub use lock::{Lock, LockGuard};
pub(crate) use whereabouts::{Blocker, Lying, Sighting, Whereabouts};

use crate::broker::Broker;
use crate::config::{Config, JobConfig};
use crate::database::Database;
use crate::error::Error;
use crate::store::{SessionRole, Store};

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
    databases: OnceLock<BTreeMap<String, Database>>,
}

impl Client {
    /// A client with the same config as the daemons.
    pub fn new(config: Config) -> Self {
        crate::tls::install_provider();
        Self(Arc::new(Inner {
            broker: Broker::new(&config),
            store: OnceLock::new(),
            databases: OnceLock::new(),
            config,
        }))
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
        let store = self.0.store.get_or_init(|| Store::open(config, redis, SessionRole::Client));
        store.check().await?;
        Ok(store)
    }

    /// The name and the handle of the job's database, if it has one.
    pub(crate) fn database_of(&self, job: &JobConfig) -> Option<(&String, &Database)> {
        let name = job.database.as_ref()?;
        let open = |(name, settings): (&String, _)| (name.clone(), Database::open(settings));
        let all = || self.config().used_databases().map(open).collect();
        self.0.databases.get_or_init(all).get_key_value(name)
    }

    pub(crate) fn job_config(&self, name: &str) -> Result<&JobConfig, Error> {
        self.config().require_jobs()?;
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
