//! Reports when each schedule last fired, and when it will fire next.

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::Serialize;

use super::Client;
use crate::config::ScheduleConfig;

/// A schedule's status. Its times are in RFC 3339, in the schedule's time zone.
#[derive(Serialize)]
pub(crate) struct ScheduleStatus {
    pub name: String,
    pub job: String,
    pub cron: String,
    /// When the schedule last fired, or `None` if it never has or Redis is down.
    pub last: Option<String>,
    pub next: Option<String>,
}

impl Client {
    pub(super) async fn schedules(&self) -> Vec<ScheduleStatus> {
        let schedules = self.config().schedules.iter();
        join_all(schedules.map(|(name, schedule)| self.schedule_status(name, schedule))).await
    }

    async fn schedule_status(&self, name: &str, schedule: &ScheduleConfig) -> ScheduleStatus {
        let last = async { self.store().await.ok()?.last_tick(name, schedule).await.ok()? };
        let next = schedule.next_after(Timestamp::now());
        ScheduleStatus {
            name: name.to_owned(),
            job: schedule.job.clone(),
            cron: schedule.cron.to_string(),
            last: last.await.map(|last| schedule.format_time(last)),
            next: next.map(|next| schedule.format_time(next.timestamp())),
        }
    }
}
