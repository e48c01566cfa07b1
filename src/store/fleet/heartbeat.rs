//! A replica's heartbeat, which publishes its report and fetches the operator's controls.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use tokio::time::Instant;

use super::cancels::CancelPage;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

static HEARTBEAT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("heartbeat.lua")));

/// A heartbeat brings so many cancels at most, so that it holds up neither Redis nor the next heartbeat.
const CANCELS_PER_PAGE: usize = 10_000;
/// A replica that has not reported for this long is taken for gone.
const REPORT_LIFE: Duration = Duration::from_secs(5);
/// A replica that stopped without signing off is remembered for this long.
pub(in crate::store) const LOST_FOR: Duration = Duration::from_secs(120);

/// The operator's controls, as a replica sees them.
#[derive(Debug, Default)]
pub(crate) struct Controls {
    pub version: String,
    /// The names of the paused queues.
    pub paused: HashSet<String>,
}

impl Store {
    pub(in crate::store) fn report_key(&self, session: &str) -> String {
        self.key(format_args!("replica:{session}"))
    }

    /// This replica's member of the sorted set `heard`, which has the time of each replica's last report. A
    /// silent replica stays there for `LOST_FOR`, and in the sorted set `replicas` only for `REPORT_LIFE`.
    fn heard_member(&self) -> String {
        let host = nix::unistd::gethostname().unwrap_or_default();
        format!("{} {}/{}", self.session_id(), host.display(), std::process::id())
    }

    /// Publishes this replica's report. Unless the controls' version is still `known`, it returns them and the
    /// cancels that follow `last_score_read`.
    pub async fn heartbeat(
        &self,
        report: &str,
        known: &str,
        last_score_read: f64,
    ) -> Result<Option<(Controls, CancelPage)>, StoreError> {
        let session = self.session_id();
        let mut script = self.script(&HEARTBEAT);
        script.key(self.key("replicas")).key(self.report_key(session));
        script.key(self.key("paused")).key(self.key("cancelled"));
        script.arg(session).arg(report).arg(milliseconds(REPORT_LIFE)).arg(known);
        script.arg(self.heard_member()).arg(milliseconds(LOST_FOR));
        script.arg(last_score_read).arg(CANCELS_PER_PAGE);
        let sent = Instant::now();
        let controls: Option<_> = script.invoke_async(&mut self.connection()?).await?;
        // After a gap in its reports, others may have taken this replica for dead, and taken over its deliveries.
        self.0.session.receipts.liveness.lock().note_report(sent, Instant::now());
        Ok(controls.map(|(version, paused, cancels, is_last, count, lowest_score)| {
            (Controls { version, paused }, CancelPage { cancels, is_last, count, lowest_score })
        }))
    }

    /// Takes this replica off the list, as it exits.
    pub async fn sign_off(&self) -> Result<(), StoreError> {
        let session = self.session_id();
        let mut leave = redis::pipe();
        leave.del(self.report_key(session)).zrem(self.key("replicas"), session);
        self.query(leave.zrem(self.key("heard"), self.heard_member())).await
    }

    pub async fn is_reporting(&self, session: &str) -> Result<bool, StoreError> {
        self.query_one(redis::pipe().exists(self.report_key(session))).await
    }
}
