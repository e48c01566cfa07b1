//! The `[schedules]` section, which names the jobs that the fleet enqueues by the clock, and their times.

use std::fmt::{self, Display};
use std::str::FromStr;

use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::values::impl_config_value;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScheduleConfig {
    /// Minute, hour, day, month and weekday, as for cron. A sixth field, in front, gives the second.
    pub cron: Cron,
    /// A name such as "Europe/Paris". By default, UTC.
    #[serde(default)]
    pub timezone: Zone,
    /// The job to enqueue.
    pub job: String,
    #[serde(default)]
    pub payload: serde_json::Value,
}

impl ScheduleConfig {
    /// The schedule's first time after `time`.
    pub fn next_after(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let is_inclusive = false;
        self.cron.parsed.find_next_occurrence(&self.in_zone(time)?, is_inclusive).ok()
    }

    /// The schedule's last time up to and including `time`.
    pub fn latest_at(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let is_inclusive = true;
        self.cron.parsed.find_previous_occurrence(&self.in_zone(time)?, is_inclusive).ok()
    }

    /// Writes `time` in RFC 3339, with the offset of the schedule's time zone.
    pub fn format_time(&self, time: Timestamp) -> String {
        time.to_zoned_datetime(self.timezone.0.clone()).strftime("%FT%T%:z").to_string()
    }

    /// Cuts `time` to the whole second, and puts it in the schedule's time zone.
    fn in_zone(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let whole = Timestamp::from_second(time.as_second()).ok()?;
        Some(whole.to_zoned_datetime(self.timezone.0.clone()))
    }
}

#[derive(Clone)]
pub(crate) struct Cron {
    text: String,
    parsed: croner::Cron,
}

impl_config_value!(Cron, "string");

impl FromStr for Cron {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // With this rule, a pattern with no `*` or `/` in its time of day, such as "30 2,14 * * *", fires once for
        // each of its times, even one that daylight saving skips or repeats. By default a list of times would not.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let parsed = parser.parse(text.trim()).map_err(|cause| {
            format!("{text:?} is not a cron pattern such as \"0 3 * * *\": {cause}")
        })?;
        Ok(Self { text: text.trim().to_owned(), parsed })
    }
}

impl Display for Cron {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[derive(Clone, SmartDefault)]
pub(crate) struct Zone(#[default(TimeZone::UTC)] TimeZone);

impl_config_value!(Zone, "string");

impl FromStr for Zone {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let unknown = |_| format!("{name:?} is not a time zone such as \"Europe/Paris\"");
        TimeZone::get(name.trim()).map(Self).map_err(unknown)
    }
}

impl Display for Zone {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    /// The local times at which a schedule fires in the two days from `start`, as a daemon finds them.
    fn times(cron: &str, zone: &str, start: &str) -> Vec<String> {
        let schedule = ScheduleConfig {
            cron: cron.parse().unwrap(),
            timezone: zone.parse().unwrap(),
            job: String::new(),
            payload: ().into(),
        };
        let start: Timestamp = start.parse().unwrap();
        let (mut last, mut fired) = (start, Vec::new());
        for minutes in 1..=2 * 24 * 60 {
            let now = start + SignedDuration::from_mins(minutes);
            let due = schedule.latest_at(now).unwrap();
            assert!(due.timestamp() <= now && schedule.next_after(now).unwrap().timestamp() > now);
            if due.timestamp() > last {
                assert_eq!(due.timestamp(), now, "it is late");
                assert_eq!(schedule.next_after(last).unwrap(), due);
                last = now;
                fired.push(due.strftime("%d %H:%M%:z").to_string());
            }
        }
        fired
    }

    #[test]
    fn a_time_that_the_clocks_skip_fires_once_right_after_the_gap() {
        let fired = times("30 2 * * *", "Europe/Paris", "2027-03-27T12:00Z");
        assert_eq!(fired, ["28 03:00+02:00", "29 02:30+02:00"]);
        let fired = times("30 2,14 * * *", "America/New_York", "2027-03-14T00:00Z");
        assert_eq!(fired, ["14 03:00-04:00", "14 14:30-04:00", "15 02:30-04:00", "15 14:30-04:00"]);
    }

    #[test]
    fn a_time_that_the_clocks_repeat_fires_once() {
        let fired = times("30 2 * * *", "Europe/Paris", "2027-10-30T12:00Z");
        assert_eq!(fired, ["31 02:30+02:00", "01 02:30+01:00"]);
        assert_eq!(times("30 1,2 * * *", "Europe/Paris", "2027-10-30T12:00Z").len(), 4);
    }

    #[test]
    fn an_interval_keeps_its_length_through_both_changes() {
        for start in ["2027-03-27T12:00Z", "2027-10-30T12:00Z"] {
            assert_eq!(times("*/30 * * * *", "Europe/Paris", start).len(), 96);
            assert_eq!(times("@hourly", "Europe/Paris", start).len(), 48);
        }
    }
}
