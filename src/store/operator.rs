//! The operator's side of `fleet`: reading the replicas' reports, and giving orders.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use serde::Serialize;

use super::fleet::{LOST_FOR, split_label};
use super::wire::milliseconds;
use super::{Report, Store, StoreError, job_label};
use crate::job::{MAX_DELAY, random_id};

static ORDER: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/order.lua")));

/// A cancel waits this long for its job: a day more than the longest delay.
pub(crate) const CANCEL_LIFE: Duration = MAX_DELAY.saturating_add(Duration::from_secs(24 * 3600));
/// Every replica holds all the cancels in memory.
pub(crate) const MAX_CANCELS: usize = 10_000;

/// A replica reports twice a second, so after this long it is told of as lost.
const LOST_AFTER: Duration = Duration::from_secs(3);

fn cancel_age(now_ms: u64, expires_ms: f64) -> u64 {
    (now_ms + milliseconds(CANCEL_LIFE)).saturating_sub(expires_ms as u64)
}

#[derive(Clone, Copy)]
pub(crate) enum Order<'a> {
    Pause {
        queue: &'a str,
    },
    Resume {
        queue: &'a str,
    },
    Cancel {
        job: &'a str,
        id: &'a str,
    },
    Uncancel {
        job: &'a str,
        id: &'a str,
    },
    /// Changes nothing, but has the replicas look for questions.
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ordered {
    Changed,
    AlreadySo,
    TooManyCancels,
}

/// The orders in force.
#[derive(Default)]
pub(crate) struct Standing {
    pub paused: BTreeSet<String>,
    pub cancels: u64,
    /// Newest first.
    pub latest_cancels: Vec<Cancel>,
}

#[derive(Serialize)]
pub(crate) struct Cancel {
    pub job: String,
    pub id: String,
    pub age_ms: u64,
}

/// A replica that has stopped reporting, and has not signed off.
#[derive(Serialize)]
pub(crate) struct LostReplica {
    pub id: String,
    pub name: String,
    pub silent_ms: u64,
}

impl Store {
    pub async fn order(&self, order: Order<'_>) -> Result<Ordered, StoreError> {
        let (verb, subject) = match order {
            Order::Pause { queue } => ("pause", queue.to_owned()),
            Order::Resume { queue } => ("resume", queue.to_owned()),
            Order::Cancel { job, id } => ("cancel", job_label(job, id)),
            Order::Uncancel { job, id } => ("uncancel", job_label(job, id)),
            Order::Answer => ("answer", String::new()),
        };
        let mut script = self.script(&ORDER);
        script.key(&[self.key("paused"), self.key("cancelled")]);
        script.arg(verb).arg(subject).arg(random_id());
        script.arg(milliseconds(CANCEL_LIFE)).arg(MAX_CANCELS);
        let answer: i64 = script.invoke_async(&mut self.connection()?).await?;
        // A cancel that a failover could undo would let its job run after all.
        if matches!(order, Order::Cancel { .. }) {
            self.await_replicas().await?;
        }
        Ok(match answer {
            1.. => Ordered::Changed,
            0 => Ordered::AlreadySo,
            _ => Ordered::TooManyCancels,
        })
    }

    /// The orders in force, with at most `listed` of the cancels.
    pub async fn standing(&self, listed: isize) -> Result<Standing, StoreError> {
        let (now, cancelled) = (self.now_ms().await?, self.key("cancelled"));
        let mut read = redis::pipe();
        read.smembers(self.key("paused")).zcount(&cancelled, now, "+inf");
        read.zrevrangebyscore_limit_withscores(&cancelled, "+inf", now, 0, listed);
        let (paused, cancels, latest): (_, _, Vec<(String, f64)>) = self.query(&read).await?;
        let cancel = |(label, expires): (String, f64)| {
            let (job, id) = split_label(&label);
            Cancel { job: job.to_owned(), id: id.to_owned(), age_ms: cancel_age(now, expires) }
        };
        Ok(Standing { paused, cancels, latest_cancels: latest.into_iter().map(cancel).collect() })
    }

    /// For each label, how long ago its job was cancelled, if it is.
    pub async fn cancel_ages(&self, labels: &[String]) -> Result<Vec<Option<u64>>, StoreError> {
        let now = self.now_ms().await?;
        let (expiries,): (Vec<Option<f64>>,) =
            self.query(redis::pipe().cmd("ZMSCORE").arg(self.key("cancelled")).arg(labels)).await?;
        let age = |expires: f64| (expires as u64 > now).then(|| cancel_age(now, expires));
        Ok(expiries.into_iter().map(|expires| age(expires?)).collect())
    }

    pub async fn lost_replicas(&self) -> Result<Vec<LostReplica>, StoreError> {
        let now = self.now_ms().await?;
        let [from, to] = [LOST_FOR, LOST_AFTER].map(|span| now - milliseconds(span));
        let (silent,): (Vec<(String, f64)>,) =
            self.query(redis::pipe().zrangebyscore_withscores(self.key("heard"), from, to)).await?;
        let lost = |(member, heard): &(String, f64)| {
            let (id, name) = split_label(member);
            LostReplica { id: id.to_owned(), name: name.to_owned(), silent_ms: now - *heard as u64 }
        };
        Ok(silent.iter().map(lost).collect())
    }

    /// The latest report of each live replica, in the order of their hosts.
    pub async fn reports(&self) -> Result<Vec<Report>, StoreError> {
        let sessions = self.members("replicas").await?;
        if sessions.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<_> = sessions.iter().map(|session| self.report_key(session)).collect();
        let (texts,): (Vec<Option<Vec<u8>>>,) =
            self.query(redis::pipe().cmd("MGET").arg(keys)).await?;
        let reports = texts.iter().flatten().map(|text| serde_json::from_slice(text));
        let mut reports: Vec<Report> = reports
            .collect::<Result<_, _>>()
            .map_err(|error| StoreError::Malformed(format!("a replica's report: {error}")))?;
        reports.sort_unstable_by(|a, b| (&a.host, a.pid).cmp(&(&b.host, b.pid)));
        Ok(reports)
    }

    /// All of one of the namespace's sorted sets.
    pub(super) async fn members(&self, set: &str) -> Result<Vec<String>, StoreError> {
        self.query(redis::pipe().zrange(self.key(set), 0, -1)).await.map(|(members,)| members)
    }

    /// Redis's clock, which all expiry follows.
    pub(super) async fn now_ms(&self) -> Result<u64, StoreError> {
        let ((seconds, micros),): ((u64, u64),) = self.query(redis::pipe().cmd("TIME")).await?;
        Ok(seconds * 1000 + micros / 1000)
    }
}
