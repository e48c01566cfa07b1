//! When each schedule has last fired, and when it will next.

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::Serialize;

use super::Client;
use crate::config::ScheduleConfig;

/// Times are in RFC 3339, in the schedule's zone.
#[derive(Serialize)]
pub(crate) struct ScheduleStatus {
    pub name: String,
    pub job: String,
    pub cron: String,
    /// `None` before the first, and while Redis is down.
    pub last: Option<String>,
    pub next: Option<String>,
}

impl Client {
    pub(super) async fn schedules(&self) -> Vec<ScheduleStatus> {
        join_all(self.config().schedules.iter().map(|(name, it)| self.schedule(name, it))).await
    }

    async fn schedule(&self, name: &str, schedule: &ScheduleConfig) -> ScheduleStatus {
        let last = async { self.store().await.ok()?.last_tick(name, schedule).await.ok()? };
        let next = schedule.next_after(Timestamp::now());
        ScheduleStatus {
            name: name.to_owned(),
            job: schedule.job.clone(),
            cron: schedule.cron.to_string(),
            last: last.await.map(|last| schedule.show(last)),
            next: next.map(|next| schedule.show(next.timestamp())),
        }
    }
}
