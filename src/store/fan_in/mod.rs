//! Counts a fan-in's children as they end. `fan_in.lua` has each operation's contract. A child's *ending* is its
//! `EndedChild` in JSON, and `name` is always the fan-in's name.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use redis::{FromRedisValue, Script, ToRedisArgs};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("fan_in.lua")));

/// A fan-in is kept for this long after a child last ended, which outlasts the longest delay.
const LIFE: Duration = Duration::from_secs(31 * 24 * 3600);
const ENDINGS_PER_READ: usize = 500;
const NO_ARGUMENTS: Option<u8> = None;

/// All that any replica needs to publish a `then` job.
#[derive(Serialize, Deserialize)]
pub(crate) struct ThenJob {
    pub queue: String,
    pub job: String,
    pub id: String,
    pub payload: Box<RawValue>,
    pub delay_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<serde_json::Map<String, serde_json::Value>>,
}

pub(crate) struct NewFanIn {
    pub children: usize,
    pub then: ThenJob,
    /// The name of the record by which the parent's id finds its result.
    pub parent: String,
    /// The time for which a duplicate of the parent may still come.
    pub keep: Duration,
}

/// One item of a job document's `children`.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct EndedChild<'a> {
    pub job: Option<&'a str>,
    pub id: &'a str,
    pub outcome: &'static str,
    pub result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

pub(crate) enum FanInChildren {
    /// All children have ended, and this is the JSON array of their endings.
    Ended(Box<RawValue>),
    /// The `then` job has ended already.
    Finished,
    /// Redis lacks the fan-in, or some of its endings.
    Unknown,
}

#[derive(Serialize)]
pub(crate) struct FanInProgress {
    pub children: u64,
    pub ended: u64,
    /// The number of children that have ended, by outcome.
    pub outcomes: BTreeMap<&'static str, u64>,
    /// The `then` job has ended too, and not as a dead letter.
    pub finished: bool,
}

fn malformed(cause: serde_json::Error) -> StoreError {
    StoreError::Malformed(format!("a fan-in: {cause}"))
}

fn read_job(json: Option<String>) -> Result<Option<ThenJob>, StoreError> {
    json.map(|json| serde_json::from_str(&json).map_err(malformed)).transpose()
}

impl Store {
    async fn run_fan_in_script<T: FromRedisValue>(
        &self,
        name: &str,
        operation: &str,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let mut script = self.script(&SCRIPT);
        script.key(self.key("expiries")).key(self.key(format_args!("children:{name}")));
        script.arg(operation).arg(milliseconds(LIFE)).arg(arguments);
        let answer = script.invoke_async(&mut self.connection()?).await?;
        // A child is acked once it is counted, so the count must outlast a failover as its commit does.
        self.await_replicas().await.map(|()| answer)
    }

    /// Stores a fan-in unless Redis has it. Returns the indexes of the children that have not ended,
    /// and the `then` job if it is due.
    pub async fn begin_fan_in(
        &self,
        name: &str,
        new: &NewFanIn,
    ) -> Result<(Vec<usize>, Option<ThenJob>), StoreError> {
        let then = serde_json::to_string(&new.then).map_err(malformed)?;
        let parent = self.key(format_args!("parent:{}", new.parent));
        let arguments = (new.children, then, parent, milliseconds(new.keep));
        let (open, due) = self.run_fan_in_script(name, "begin", arguments).await?;
        Ok((open, read_job(due)?))
    }

    /// Counts a child as ended. Returns whether the fan-in is known, and its `then` job if that is due.
    /// Results are kept for as long as all endings stay within `bound` bytes.
    pub async fn end_child(
        &self,
        name: &str,
        index: usize,
        child: EndedChild<'_>,
        bound: usize,
    ) -> Result<(bool, Option<ThenJob>), StoreError> {
        let error = Some("left out, as the children's results and errors pass bounds.body");
        let has_more = child.result.is_some() || child.error.is_some();
        let short = EndedChild { result: None, error: error.filter(|_| has_more), ..child };
        let [whole, short] =
            [child, short].map(|ending| serde_json::to_string(&ending).map_err(malformed));
        let arguments = (index, child.outcome, whole?, short?, bound);
        let (is_known, due) = self.run_fan_in_script(name, "note", arguments).await?;
        Ok((is_known, read_job(due)?))
    }

    /// Notes that the `then` job has been published, so that it is no longer due.
    pub async fn note_then_sent(&self, name: &str) -> Result<(), StoreError> {
        self.run_fan_in_script(name, "sent", NO_ARGUMENTS).await
    }

    /// Notes that the parent's ack is safe. A finished fan-in is then kept only for its `keep`.
    pub async fn note_parent_acked(&self, name: &str) -> Result<(), StoreError> {
        self.run_fan_in_script(name, "acked", NO_ARGUMENTS).await
    }

    pub async fn read_children(&self, name: &str) -> Result<FanInChildren, StoreError> {
        // This gives whether the fan-in is finished, and the number of its children if all have ended.
        let check = || self.run_fan_in_script::<(bool, Option<usize>)>(name, "check", NO_ARGUMENTS);
        if let (false, Some(count)) = check().await?
            && let Some(endings) = self.read_endings(name, count).await?
        {
            let array = format!("[{}]", endings.join(","));
            return RawValue::from_string(array).map(FanInChildren::Ended).map_err(malformed);
        }
        // The fan-in may have been finished, and its endings deleted, while they were being read.
        let (is_finished, _) = check().await?;
        Ok(if is_finished { FanInChildren::Finished } else { FanInChildren::Unknown })
    }

    /// Reads the children's endings, or returns `None` if any is gone. No script reads them, as Lua is
    /// slow with large strings.
    async fn read_endings(
        &self,
        name: &str,
        count: usize,
    ) -> Result<Option<Vec<String>>, StoreError> {
        let key = self.key(format_args!("children:{name}"));
        let mut endings: Vec<Option<String>> = Vec::with_capacity(count);
        for page in Vec::from_iter(0..count).chunks(ENDINGS_PER_READ) {
            let read: Vec<_> =
                self.query_one(redis::pipe().cmd("HMGET").arg(&key).arg(page)).await?;
            endings.extend(read);
        }
        Ok(endings.into_iter().collect())
    }

    /// Reads the progress of the latest fan-in of the job whose record has the name `parent`.
    pub async fn fan_in_progress(&self, parent: &str) -> Result<Option<FanInProgress>, StoreError> {
        const OUTCOMES: [&str; 4] = ["done", "dead", "cancelled", "superseded"];
        let parent = self.key(format_args!("parent:{parent}"));
        let key: Option<String> = self.query_one(redis::pipe().get(parent)).await?;
        let Some(key) = key else { return Ok(None) };
        let mut read = redis::pipe();
        read.hmget(&key, &["count", "ended", "finished"]).hmget(&key, &OUTCOMES);
        let ([children, ended, finished], counts): ([Option<u64>; 3], Vec<Option<u64>>) =
            self.query(&read).await?;
        let counts = counts.into_iter().map(Option::unwrap_or_default);
        Ok(children.map(|children| FanInProgress {
            children,
            ended: ended.unwrap_or_default(),
            outcomes: OUTCOMES.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect(),
            finished: finished.is_some(),
        }))
    }

    /// Notes that the `then` job has ended. The endings are deleted, and the counts stay.
    pub async fn finish_fan_in(&self, name: &str) -> Result<(), StoreError> {
        self.run_fan_in_script(name, "finish", NO_ARGUMENTS).await
    }
}
