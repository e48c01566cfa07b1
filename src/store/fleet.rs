//! What replicas and the operator tell each other: reports one way, orders the other.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use tokio::time::Instant;

use super::wire::milliseconds;
use super::{Store, StoreError};

static HEARTBEAT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/heartbeat.lua")));

/// A replica that has not reported for this long is taken for gone.
const REPORT_LIFE: Duration = Duration::from_secs(5);
/// For how long one that did not sign off is remembered.
pub(super) const LOST_FOR: Duration = Duration::from_secs(120);

/// How a job is named in the lock table and among the cancelled. A job's name holds no space.
pub(crate) fn job_label(job: &str, id: &str) -> String {
    [job, " ", id].concat()
}

pub(super) fn split_label(label: &str) -> (&str, &str) {
    label.split_once(' ').unwrap_or((label, ""))
}

/// The operator's standing orders. Whoever changes them sets the meta hash's `orders` to a new value.
#[derive(Debug, Default)]
pub(crate) struct Controls {
    pub version: String,
    /// Queues.
    pub paused: HashSet<String>,
    /// Job labels.
    pub cancelled: HashSet<String>,
}

impl Store {
    pub(super) fn report_key(&self, session: &str) -> String {
        self.key(format_args!("replica:{session}"))
    }

    fn heard_as(&self) -> String {
        let host = nix::unistd::gethostname().unwrap_or_default();
        format!("{} {}/{}", self.session_id(), host.display(), std::process::id())
    }

    /// Publishes this replica's report. Returns the orders, unless theirs is the `known` version.
    pub async fn heartbeat(
        &self,
        report: &str,
        known: &str,
    ) -> Result<Option<Controls>, StoreError> {
        let session = self.session_id();
        let keys = [
            self.key("replicas"),
            self.report_key(session),
            self.key("paused"),
            self.key("cancelled"),
        ];
        let mut script = self.script(&HEARTBEAT);
        script.key(&keys).arg(session).arg(report).arg(milliseconds(REPORT_LIFE)).arg(known);
        script.arg(self.heard_as()).arg(milliseconds(LOST_FOR));
        let sent = Instant::now();
        let orders: Option<_> = script.invoke_async(&mut self.connection()?).await?;
        self.0.session.receipts.liveness.lock().note_report(sent, Instant::now());
        Ok(orders.map(|(version, paused, cancelled)| Controls { version, paused, cancelled }))
    }

    /// Takes this replica off the list, as it exits.
    pub async fn sign_off(&self) -> Result<(), StoreError> {
        let session = self.session_id();
        let mut leave = redis::pipe();
        leave.del(self.report_key(session)).zrem(self.key("replicas"), session);
        self.query(leave.zrem(self.key("heard"), self.heard_as())).await
    }

    pub async fn is_reporting(&self, session: &str) -> Result<bool, StoreError> {
        self.query(redis::pipe().exists(self.report_key(session))).await.map(|(exists,)| exists)
    }
}
