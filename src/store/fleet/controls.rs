//! The operator's side of the controls: pausing queues and cancelling jobs, and reading what is in
//! force.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use redis::Script;
use serde::Serialize;

use super::cancels::{CANCEL_LIFE, MAX_CANCELS, split_label};
use crate::job::random_id;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("controls.lua")));

/// Redis keeps only when a cancel expires, which is `CANCEL_LIFE` after it was made.
fn cancel_age(now_ms: u64, expires_ms: f64) -> u64 {
    (now_ms + milliseconds(CANCEL_LIFE)).saturating_sub(expires_ms as u64)
}

/// Every change gives the controls a new version, which also makes the replicas look for questions.
#[derive(Clone, Copy)]
pub(crate) enum ControlChange<'a> {
    Pause { queue: &'a str },
    Resume { queue: &'a str },
    Cancel { labels: &'a [String] },
    Uncancel { labels: &'a [String] },
    AnnounceQuestion,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ControlAnswer {
    Changed,
    AlreadySo,
    TooManyCancels,
}

#[derive(Default)]
pub(crate) struct ActiveControls {
    pub paused: BTreeSet<String>,
    pub cancels: u64,
    /// The latest cancels, newest first.
    pub latest_cancels: Vec<Cancel>,
}

#[derive(Serialize)]
pub(crate) struct Cancel {
    pub job: String,
    pub id: String,
    pub age_ms: u64,
}

impl Store {
    pub async fn change_controls(
        &self,
        change: ControlChange<'_>,
    ) -> Result<ControlAnswer, StoreError> {
        let (verb, subjects) = match change {
            ControlChange::Pause { queue } => ("pause", &[queue.to_owned()][..]),
            ControlChange::Resume { queue } => ("resume", &[queue.to_owned()][..]),
            ControlChange::Cancel { labels } => ("cancel", labels),
            ControlChange::Uncancel { labels } => ("uncancel", labels),
            ControlChange::AnnounceQuestion => ("answer", &[][..]),
        };
        let mut script = self.script(&SCRIPT);
        script.key(&[self.key("paused"), self.key("cancelled")]);
        // The random id is the controls' new version, by which the replicas notice the change.
        script.arg(verb).arg(random_id());
        script.arg(milliseconds(CANCEL_LIFE)).arg(MAX_CANCELS).arg(subjects);
        let answer: i64 = script.invoke_async(&mut self.connection()?).await?;
        // A cancel that a failover could undo would let its job run after all.
        if matches!(change, ControlChange::Cancel { .. }) {
            self.await_replicas().await?;
        }
        Ok(match answer {
            1.. => ControlAnswer::Changed,
            0 => ControlAnswer::AlreadySo,
            _ => ControlAnswer::TooManyCancels,
        })
    }

    /// Reads the controls that are in force, with at most `listed` of the cancels.
    pub async fn active_controls(&self, listed: isize) -> Result<ActiveControls, StoreError> {
        let (now, cancelled) = (self.now_ms().await?, self.key("cancelled"));
        let mut read = redis::pipe();
        read.smembers(self.key("paused")).zcount(&cancelled, now, "+inf");
        read.zrevrangebyscore_limit_withscores(&cancelled, "+inf", now, 0, listed);
        let (paused, cancels, latest): (_, _, Vec<(String, f64)>) = self.query(&read).await?;
        let cancel = |(label, expires): (String, f64)| {
            let (job, id) = split_label(&label);
            Cancel { job: job.to_owned(), id: id.to_owned(), age_ms: cancel_age(now, expires) }
        };
        let latest_cancels = latest.into_iter().map(cancel).collect();
        Ok(ActiveControls { paused, cancels, latest_cancels })
    }

    /// For each label, returns how many milliseconds ago its job was cancelled, if it is.
    pub async fn cancel_ages(&self, labels: &[String]) -> Result<Vec<Option<u64>>, StoreError> {
        let (now, cancelled) = (self.now_ms().await?, self.key("cancelled"));
        let expiries: Vec<Option<f64>> =
            self.query_one(redis::pipe().cmd("ZMSCORE").arg(cancelled).arg(labels)).await?;
        let age = |expires: f64| (expires as u64 > now).then(|| cancel_age(now, expires));
        Ok(expiries.into_iter().map(|expires| age(expires?)).collect())
    }
}
