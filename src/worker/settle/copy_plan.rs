//! For how long the copy of a retried or deferred job waits, and which headers it has. There is no I/O here.
//!
//! A copy carries four counts. `attempts` are the spent ones. `unrouted_count` is how often, since the last attempt, a
//! replica had no job type for the message, which spends no attempt. `deferrals` is how often the job has gone on
//! waiting in the broker since it was last due, and `defer_replies` how often the handler has replied `defer`. A
//! job's *age* counts from `waiting_since`, when it first came to a replica.

use std::time::{Duration, SystemTime};

use crate::backoff::doubled;
use crate::config::RetryConfig;
use crate::job::{DeathReason, FailureCause, MAX_DELAY, OwnHeaders, RetryAfter, SetAside};
use crate::worker::outcome::{Attempts, Deferral};

/// A handler that defers a job by nothing would otherwise spin.
const MIN_ASKED_DELAY: Duration = Duration::from_millis(100);

pub(super) struct PlannedCopy {
    pub headers: OwnHeaders,
    pub delay: Duration,
}

/// Plans a copy from what is known of the original.
pub(super) struct CopyPlanner<'a> {
    pub headers: &'a OwnHeaders,
    pub attempts: Attempts,
    pub retry: RetryConfig,
    pub expires: Option<SystemTime>,
    /// For how long the broker would have kept the original in its queue.
    pub time_to_live: Option<Duration>,
    pub now: SystemTime,
}

impl CopyPlanner<'_> {
    /// `cause` is what the job would have died of, had this attempt been its last.
    pub fn plan_retry(&self, cause: &FailureCause, after: Option<RetryAfter>) -> PlannedCopy {
        // This is the count of unrouted deliveries if `cause` is another of those, and otherwise of spent attempts.
        let earlier = self.attempts.earlier_failures(cause);
        let mut copy = self.due_after(self.backoff(after, earlier));
        (copy.headers.attempts, copy.headers.unrouted_count) = match cause.reason {
            DeathReason::Unrouted => (self.attempts.spent, earlier + 1),
            _ => (earlier + 1, 0),
        };
        copy.headers.last_error = Some(cause.error.clone());
        copy
    }

    pub fn plan_deferral(&self, deferral: &Deferral) -> PlannedCopy {
        match *deferral {
            Deferral::Waiting { waiting_since, backlog } => {
                // A job must not escape its time to live by being set aside, as an overflow queue has none.
                let earlier = self.headers.set_aside.and_then(|set_aside| set_aside.expires);
                let expires = earlier.or_else(|| self.now.checked_add(self.time_to_live?));
                let set_aside = backlog.map(|backlog| SetAside { backlog, at: self.now, expires });
                let mut headers = OwnHeaders { waiting_since, set_aside, ..self.headers.clone() };
                // A copy that is made for the broker's sake, of a job that has not waited, does not count.
                headers.deferrals += u32::from(waiting_since.is_some());
                PlannedCopy { headers, delay: Duration::ZERO }
            }
            // The job cannot start yet, as its `run_at` has not come or its rows in the database are locked.
            Deferral::NotDue(delay) => self.due_after(delay),
            Deferral::Debounced { number, wait, .. } => {
                let mut copy = self.due_after(wait);
                copy.headers.debounce_number = Some(number);
                copy
            }
            Deferral::AskedByHandler(after) => {
                let delay = self.backoff(after, self.headers.defer_replies);
                let mut copy = self.due_after(delay.max(MIN_ASKED_DELAY));
                copy.headers.defer_replies += 1;
                copy
            }
            // A delay queue has let the job go this much too soon.
            Deferral::CameEarly(delay) => PlannedCopy { headers: self.headers.clone(), delay },
        }
    }

    /// A copy that will arrive as a new job does, with no age in any replica's line.
    fn due_after(&self, delay: Duration) -> PlannedCopy {
        let due = Some(self.now + delay);
        let headers = OwnHeaders {
            deferrals: 0,
            waiting_since: None,
            set_aside: None,
            due,
            ..self.headers.clone()
        };
        PlannedCopy { headers, delay }
    }

    /// The wait that the handler asked for, or else the back-off after so many `earlier` waits. It ends
    /// when the job expires, because in an ordered queue other jobs wait with it.
    fn backoff(&self, after: Option<RetryAfter>, earlier: u32) -> Duration {
        let RetryConfig { delay, max_delay, .. } = self.retry;
        let backoff = doubled(*delay, *max_delay.max(delay), earlier);
        let time_left = self.expires.map(|end| end.duration_since(self.now).unwrap_or_default());
        // The handler asks for an exact wait, or for a least one that the back-off may exceed.
        let wait = after.map_or(backoff, |after| after.given(backoff));
        wait.min(time_left.unwrap_or(MAX_DELAY)).min(MAX_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: SystemTime = SystemTime::UNIX_EPOCH;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// The copy's delay in milliseconds, its four counts, and whether it keeps its age.
    fn plan(
        expires: Option<SystemTime>,
        plan: impl Fn(&CopyPlanner) -> PlannedCopy,
    ) -> (u128, [u32; 4], bool) {
        let headers = &OwnHeaders {
            attempts: 1,
            unrouted_count: 2,
            deferrals: 3,
            defer_replies: 4,
            waiting_since: Some(NOW),
            ..OwnHeaders::default()
        };
        let attempts = Attempts { spent: 1, unrouted: 2, allowed: 9 };
        let planner = CopyPlanner {
            headers,
            attempts,
            retry: RetryConfig::default(),
            expires,
            time_to_live: None,
            now: NOW,
        };
        let PlannedCopy { headers, delay } = plan(&planner);
        let counts =
            [headers.attempts, headers.unrouted_count, headers.deferrals, headers.defer_replies];
        (delay.as_millis(), counts, headers.waiting_since.is_some())
    }

    #[test]
    fn a_retry_counts_its_own_kind_of_failure_and_never_waits_past_the_expiry() {
        let after = Some(RetryAfter::Exactly(seconds(7)));
        let cases = [
            (DeathReason::Exhausted, None, (7000, [2, 0, 0, 4], false)),
            (DeathReason::Unrouted, None, (7000, [1, 3, 0, 4], false)),
            (DeathReason::Exhausted, Some(NOW + seconds(5)), (5000, [2, 0, 0, 4], false)),
        ];
        for (reason, expires, expected) in cases {
            let cause = FailureCause::new(reason, "no");
            assert_eq!(plan(expires, |planner| planner.plan_retry(&cause, after)), expected);
        }
    }

    #[test]
    fn no_deferral_spends_an_attempt_and_only_one_that_was_waiting_keeps_its_age() {
        let waiting = |waiting_since| Deferral::Waiting { waiting_since, backlog: None };
        let asked = |delay| Deferral::AskedByHandler(Some(RetryAfter::Exactly(delay)));
        let debounced = Deferral::Debounced { number: 8, wait: seconds(2), ack_after: None };
        let cases = [
            (waiting(Some(NOW)), (0, [1, 2, 4, 4], true)),
            (waiting(None), (0, [1, 2, 3, 4], false)),
            (Deferral::CameEarly(seconds(2)), (2000, [1, 2, 3, 4], true)),
            (Deferral::NotDue(seconds(2)), (2000, [1, 2, 0, 4], false)),
            (debounced, (2000, [1, 2, 0, 4], false)),
            (asked(seconds(2)), (2000, [1, 2, 0, 5], false)),
            (asked(seconds(0)), (100, [1, 2, 0, 5], false)),
        ];
        for (deferral, expected) in cases {
            let planned = plan(None, |planner| planner.plan_deferral(&deferral));
            assert_eq!(planned, expected, "{deferral:?}");
        }
    }
}
