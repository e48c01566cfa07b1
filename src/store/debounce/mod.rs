//! Decides which of the jobs that share a debounce key run. `debounce.lua` has the rules.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{Script, ScriptInvocation};

use crate::config::DebounceConfig;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("debounce.lua")));

/// A job that has a `debounce`, by the digests that stand for it in Redis.
#[derive(Debug)]
pub(crate) struct DebouncedJob {
    /// The digest of the debounce key, which is the same for jobs that supersede each other.
    pub key: String,
    /// The job's number, which is higher for later jobs of the key. It is `None` until the job has been
    /// counted.
    pub number: Option<u64>,
    /// The name under which format 1 noted whether the job was superseded. It is set if `number` is too low to be one
    /// that Redis gives now, and so may come from format 1.
    pub format_1_name: Option<String>,
    /// Redis has answered that a later job of the key has started, so this one must not.
    pub is_overtaken: AtomicBool,
}

impl DebouncedJob {
    pub fn is_overtaken(&self) -> bool {
        self.is_overtaken.load(Ordering::Relaxed)
    }
}

/// What a sequencer tells Redis of a message that it has taken from the queue.
pub(crate) struct DebouncedArrival<'a> {
    pub settings: &'a DebounceConfig,
    pub term: u64,
    /// The serial rises from message to message within a term.
    pub serial: u64,
    pub is_redelivered: bool,
    pub has_message_id: bool,
    /// For a job that is remembered, this has a digest that its duplicates share, and the time for
    /// which they may come.
    pub remembered: Option<(String, Duration)>,
}

impl Store {
    fn debounce_key(&self, job: &DebouncedJob) -> String {
        self.key(format_args!("burst:{}", job.key))
    }

    fn debounce_script(&self, operation: &str) -> ScriptInvocation<'static> {
        let mut script = self.script(&SCRIPT);
        script.key(self.key("expiries")).arg(operation);
        script
    }

    /// Counts a job into its burst. Returns the job's number and how long it is to wait, or `None` if a
    /// later sequencer has begun.
    pub async fn count_debounced(
        &self,
        job: &DebouncedJob,
        arrival: &DebouncedArrival<'_>,
    ) -> Result<Option<(u64, Duration)>, StoreError> {
        let DebouncedArrival { settings, term, serial, remembered, .. } = arrival;
        let (name, remember) = remembered.as_ref().map(|(name, time)| (name, *time)).unzip();
        // The script takes an `at_most` of 0 for none.
        let at_most = *settings.at_most.unwrap_or_default();
        let mut script = self.debounce_script("count");
        script
            .key(self.debounce_key(job))
            .key(name.map(|name| self.key(format_args!("counted:{name}"))))
            .arg((term, serial))
            .arg(&[*settings.quiet, at_most, remember.unwrap_or_default()].map(milliseconds))
            .arg((arrival.is_redelivered, arrival.has_message_id));
        let answer: Option<(u64, u64)> = script.invoke_async(&mut self.connection()?).await?;
        Ok(answer.map(|(number, wait)| (number, Duration::from_millis(wait))))
    }

    /// Whether a job whose wait is over was the last of its burst.
    pub async fn is_last_of_burst(&self, job: &DebouncedJob) -> Result<bool, StoreError> {
        let Some(number) = job.number else { return Ok(true) };
        let format_1_key =
            job.format_1_name.as_ref().map(|name| self.key(format_args!("debounced:{name}")));
        let mut script = self.debounce_script("check");
        script.key(self.debounce_key(job)).key(format_1_key).arg(number);
        Ok(script.invoke_async(&mut self.connection()?).await?)
    }

    /// Notes that these jobs start, in this order, and marks those that are overtaken instead.
    /// The caller must hold the locks of their debounce keys.
    pub async fn start_debounced(&self, jobs: &[Arc<DebouncedJob>]) -> Result<(), StoreError> {
        let counted = || jobs.iter().filter(|job| job.number.is_some());
        let mut script = self.debounce_script("start");
        for job in counted() {
            script.key(self.debounce_key(job)).arg(job.number);
        }
        let may_run: Vec<bool> = script.invoke_async(&mut self.connection()?).await?;
        for (job, may_run) in counted().zip(may_run) {
            job.is_overtaken.store(!may_run, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Notes that a job will not come again, so that its key can expire once all its jobs have ended.
    pub async fn finish_debounced(
        &self,
        job: &DebouncedJob,
        remember: Duration,
    ) -> Result<(), StoreError> {
        let Some(number) = job.number else { return Ok(()) };
        let mut script = self.debounce_script("finish");
        script.key(self.debounce_key(job)).arg((number, milliseconds(remember)));
        Ok(script.invoke_async(&mut self.connection()?).await?)
    }
}
