//! Tracks which times of each schedule the fleet has published a job for. A *tick* is one of those
//! times. A replica reserves a tick for a few seconds, publishes its job, and then notes that it has.
//! `schedule.lua` has the rules.

use std::sync::LazyLock;

use jiff::{SignedDuration, Timestamp};
use redis::Script;

use crate::config::ScheduleConfig;
use crate::job::digest;
use crate::store::error::StoreError;
use crate::store::handle::Store;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("schedule.lua")));

/// Who is to publish the job for one of a schedule's times.
#[derive(PartialEq)]
pub(crate) enum TickStatus {
    Ours,
    /// Another replica is publishing the job.
    Taken,
    /// No job is owed: it has been published, or the time is still ahead or older than the schedule.
    Done,
}

impl Store {
    /// The schedule's Redis key. A change of its times or its zone makes a new schedule, which does not
    /// make up for what it would have run before.
    fn schedule_key(&self, name: &str, schedule: &ScheduleConfig) -> String {
        let (cron, zone) = (schedule.cron.to_string(), schedule.timezone.to_string());
        self.key(format_args!("schedule:{name}:{}", digest(&[cron.as_bytes(), zone.as_bytes()])))
    }

    async fn run_schedule_script(
        &self,
        operation: &str,
        name: &str,
        schedule: &ScheduleConfig,
        due: Timestamp,
    ) -> Result<String, StoreError> {
        // The script keeps published ticks as ranges, and extends the one that ends at the previous tick.
        let just_before = due.checked_sub(SignedDuration::from_secs(1)).ok();
        let previous = just_before.and_then(|time| schedule.latest_at(time));
        let previous = previous.map_or(0, |time| time.timestamp().as_second());
        let mut script = self.script(&SCRIPT);
        // `expiries` lists the keys that are to expire, so that a schedule no longer in use is deleted.
        script.key(self.key("expiries")).key(self.schedule_key(name, schedule));
        script.arg((operation, due.as_second(), previous));
        Ok(script.invoke_async(&mut self.connection()?).await?)
    }

    pub async fn reserve_tick(
        &self,
        name: &str,
        schedule: &ScheduleConfig,
        due: Timestamp,
    ) -> Result<TickStatus, StoreError> {
        let answer = self.run_schedule_script("claim", name, schedule, due).await?;
        Ok(match answer.as_str() {
            "yours" => TickStatus::Ours,
            "taken" => TickStatus::Taken,
            _ => TickStatus::Done,
        })
    }

    pub async fn note_tick_published(
        &self,
        name: &str,
        schedule: &ScheduleConfig,
        due: Timestamp,
    ) -> Result<(), StoreError> {
        self.run_schedule_script("published", name, schedule, due).await.map(drop)
    }

    /// The tick that was published most recently. If the clock has gone back, that may not be the highest one.
    pub async fn last_tick(
        &self,
        name: &str,
        schedule: &ScheduleConfig,
    ) -> Result<Option<Timestamp>, StoreError> {
        let key = self.schedule_key(name, schedule);
        let last: Option<i64> = self.query_one(redis::pipe().hget(key, "last")).await?;
        Ok(last.and_then(|last| Timestamp::from_second(last).ok()))
    }
}
