//! The [`Client`], through which the commands, the console and other programs act on a fleet from
//! outside. Each file in this module adds the methods for one task.

mod backup;
mod cancel;
mod enqueue;
mod job_ids;
mod job_search;
mod letters;
mod lock;
mod lock_list;
mod order;
mod outbox;
mod pause;
mod problems;
mod questions;
mod result;
mod state;
mod status;
mod tenants;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub(crate) use backup::ImportOutcome;
pub(crate) use cancel::CancelRequest;
pub use enqueue::Submission;
pub(crate) use job_ids::describe_job;
pub(crate) use job_search::{
    BlockingJob, FoundCheckpoint, FoundLetter, JobLocation, JobSearchResult,
};
pub(crate) use letters::{
    ActionOutcome, LetterAction, LetterBody, LetterListing, LetterSummary, ReadProgress, Selection,
};
pub(crate) use lock::this_process;
pub use lock::{Lock, LockGuard};
pub(crate) use outbox::UnsentJob;
pub(crate) use pause::PauseOutcome;
pub(crate) use status::FleetStatus;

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
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    config: Config,
    broker: Broker,
    store: OnceLock<Store>,
    databases: OnceLock<BTreeMap<String, Database>>,
}

impl Client {
    /// Creates a client. Give it the same config as the daemons.
    pub fn new(config: Config) -> Self {
        crate::tls::install_provider();
        let broker = Broker::new(&config);
        Self(Arc::new(ClientInner {
            config,
            broker,
            store: OnceLock::new(),
            databases: OnceLock::new(),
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

    /// Returns the handle on Redis. Fails if the config has no Redis, or Redis does not answer.
    pub(crate) async fn store(&self) -> Result<&Store, Error> {
        let config = self.config();
        let redis = config.redis.as_ref().ok_or_else(|| {
            Error::invalid("this needs Redis, and the config has none; set redis.url")
        })?;
        let store = self.0.store.get_or_init(|| Store::open(config, redis, SessionRole::Client));
        store.check().await?;
        Ok(store)
    }

    fn databases(&self) -> &BTreeMap<String, Database> {
        let open = |(name, settings): (&String, _)| (name.clone(), Database::open(settings));
        self.0.databases.get_or_init(|| self.config().databases.iter().map(open).collect())
    }

    /// Returns the name and the handle of the job's database, if the job has one.
    pub(crate) fn database_of(&self, job: &JobConfig) -> Option<(&String, &Database)> {
        self.databases().get_key_value(job.database.as_ref()?)
    }

    pub(crate) fn job_config(&self, name: &str) -> Result<&JobConfig, Error> {
        self.config().require_jobs()?;
        let jobs = &self.config().jobs;
        jobs.get(name).ok_or_else(|| {
            let known = jobs.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            Error::invalid(format!("the config has no job named {name:?}; its jobs are: {known}"))
        })
    }

    fn check_queue(&self, name: &str) -> Result<(), Error> {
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

    fn check_key(&self, key: &str) -> Result<(), Error> {
        let longest = self.config().bounds.key_length;
        if (1..=longest.0).contains(&key.len()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a key must have from 1 byte to bounds.key_length, which is {longest}"
        )))
    }
}
