//! Works out from `run_at` and `expires` when a job may start, and when it no longer may.

use std::time::{Duration, SystemTime};

use crate::config::{Expiry, JobConfig, parse_expiry, parse_time, parse_time_in_utc};
use crate::job::{DeathReason, FailureCause, Fields, MAX_DELAY, Message, TaskFormat, Template};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Timing {
    pub run_at: Option<SystemTime>,
    pub expires: Option<SystemTime>,
}

impl Timing {
    pub(super) fn of(
        job: &JobConfig,
        message: &Message,
        fields: &Fields,
    ) -> Result<Self, FailureCause> {
        // Celery's worker reads an `eta` that has no offset as UTC.
        let is_celery = job.task_format.is_some_and(TaskFormat::is_celery);
        let parse_run_at = if is_celery { parse_time_in_utc } else { parse_time };
        let run_at = render_and_parse(&job.run_at, fields, parse_run_at)?
            .filter(|_| !message.own_headers.run_now);
        let expires =
            render_and_parse(&job.expires, fields, parse_expiry)?.map(|expiry| match expiry {
                Expiry::At(time) => time,
                // Each copy has a due time of its own, so it carries the expiry that was worked out for the
                // first message.
                Expiry::After(period) => message
                    .own_headers
                    .expires
                    .unwrap_or_else(|| first_due(message, run_at) + *period),
            });
        Ok(Self { run_at, expires })
    }

    /// How long the job should wait in the broker. A wait beyond `MAX_DELAY` is cut short, and the job
    /// is then looked at again.
    pub fn time_until_start(self, now: SystemTime) -> Option<Duration> {
        let run_at = self.run_at?;
        let until = self.expires.map_or(run_at, |expires| expires.min(run_at));
        let wait = until.duration_since(now).ok()?;
        (!wait.is_zero()).then_some(wait.min(MAX_DELAY))
    }

    pub fn check_expiry(self, now: SystemTime) -> Result<(), FailureCause> {
        match self.expires {
            Some(expires) if expires <= now => {
                let at = humantime::format_rfc3339_millis(expires);
                Err(FailureCause::new(
                    DeathReason::Expired,
                    format!("the job expired at {at}, before it could start"),
                ))
            }
            _ => Ok(()),
        }
    }
}

fn render_and_parse<T>(
    template: &Option<Template>,
    fields: &Fields,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, FailureCause> {
    let Some(template) = template else { return Ok(None) };
    let invalid = |why| {
        FailureCause::new(DeathReason::Template, format!("in the template \"{template}\", {why}"))
    };
    template.render_optional(fields)?.map(|text| parse(&text).map_err(invalid)).transpose()
}

/// When the job was first due, which is the later of `run_at` and when its first message became ready: at its
/// producer's timestamp or, if leasehold has sent it, at the end of any delay. A message that tells neither is due now.
fn first_due(message: &Message, run_at: Option<SystemTime>) -> SystemTime {
    let now = SystemTime::now();
    // The message has arrived, so it was ready by now, whatever its producer's clock or unit says.
    run_at.max(message.ready_at().map(|ready| ready.min(now))).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use serde_json::{Value, json};

    use super::*;
    use crate::config::Config;
    use crate::decode::decode;

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn timing(payload: Value, change: impl FnOnce(&mut Message)) -> Result<Timing, FailureCause> {
        let keys = "queue = 'q'\nrun_at = '${payload.at}'\nexpires = '${payload.until}'";
        let config = Config::from_toml(&format!("[jobs.work]\n{keys}")).unwrap();
        let mut message = Message { body: payload.to_string().into(), ..Message::default() };
        change(&mut message);
        decode(&config, "work", &message).map(|decoded| decoded.timing)
    }

    #[test]
    fn no_value_means_now_and_never() {
        for payload in [json!({}), json!({"at": null, "until": ""})] {
            assert_eq!(timing(payload, |_| ()).unwrap(), Timing::default());
        }
    }

    #[test]
    fn a_duration_counts_from_when_the_job_was_first_due() {
        let expires = |payload, change: fn(&mut Message)| timing(payload, change).unwrap().expires;
        let (plain, timed) = (json!({"until": "1m"}), json!({"at": 2000, "until": "1m"}));
        let stamped: fn(&mut Message) = |message| message.properties.timestamp = Some(1000);
        assert_eq!(expires(plain.clone(), stamped), Some(at(1060)));
        assert_eq!(expires(timed.clone(), stamped), Some(at(2060)));
        assert_eq!(
            expires(timed.clone(), |message| message.own_headers.due = Some(at(3000))),
            Some(at(3060))
        );
        assert_eq!(
            expires(timed, |message| message.own_headers.expires = Some(at(5))),
            Some(at(5))
        );

        let in_milliseconds: fn(&mut Message) =
            |message| message.properties.timestamp = Some(1_000_000_000_000);
        assert_eq!(expires(plain, in_milliseconds), Some(at(1_000_000_060)));
    }

    #[test]
    fn a_job_waits_until_it_is_due_or_has_expired_and_never_starts_early() {
        let timing = Timing { run_at: Some(at(100)), expires: None };
        assert_eq!(timing.time_until_start(at(40)), Some(Duration::from_secs(60)));
        assert_eq!(
            (timing.time_until_start(at(100)), timing.time_until_start(at(101))),
            (None, None)
        );
        assert_eq!(
            Timing { run_at: Some(at(1 << 32)), ..timing }.time_until_start(at(0)),
            Some(MAX_DELAY)
        );

        let hopeless = Timing { expires: Some(at(50)), ..timing };
        assert_eq!(hopeless.time_until_start(at(40)), Some(Duration::from_secs(10)));
        assert!(hopeless.check_expiry(at(49)).is_ok());
        assert!(
            hopeless.time_until_start(at(50)).is_none() && hopeless.check_expiry(at(50)).is_err()
        );
    }

    #[test]
    fn a_value_that_is_no_time_names_its_template() {
        for payload in [json!({"at": "5m"}), json!({"at": [1]}), json!({"until": "soon"})] {
            let death = timing(payload, |_| ()).unwrap_err();
            assert!(death.reason == DeathReason::Template && death.error.contains("${payload."));
        }
    }
}
