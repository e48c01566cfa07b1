//! Tells whether other replicas may have taken this one for dead, which they do after two seconds with
//! no report. They may then have let a redelivery replace one of its deliveries. This file does no I/O.

use std::time::Duration;

use tokio::time::Instant;

/// A longer gap between reports is a silence. It is under two seconds, to allow for the time that a
/// report and an ack take to arrive.
const MAX_SILENCE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub(in crate::store) struct Liveness(Option<Reporting>);

/// A stretch of time in which reports have reached Redis with no long silence between them.
struct Reporting {
    since: Instant,
    last_sent: Instant,
}

impl Liveness {
    /// Notes a report that Redis has answered.
    pub fn note_report(&mut self, sent: Instant, answered: Instant) {
        let since = self.reporting_since(answered).unwrap_or(answered);
        self.0 = Some(Reporting { since, last_sent: sent });
    }

    /// Whether there has been a silence at any time between `since` and `now`.
    pub fn has_been_silent(&self, since: Instant, now: Instant) -> bool {
        self.reporting_since(now).is_none_or(|reporting_since| since < reporting_since)
    }

    fn reporting_since(&self, now: Instant) -> Option<Instant> {
        let reporting = self.0.as_ref()?;
        (now - reporting.last_sent <= MAX_SILENCE).then_some(reporting.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_counts_for_all_that_began_before_its_end() {
        let (start, mut liveness) = (Instant::now(), Liveness::default());
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        assert!(liveness.has_been_silent(at(0), at(0)));

        for time in [0, 1000, 2000] {
            liveness.note_report(at(time), at(time + 1));
        }
        assert!(!liveness.has_been_silent(at(10), at(3000)));
        assert!(liveness.has_been_silent(at(10), at(4000)));

        liveness.note_report(at(2500), at(5000));
        liveness.note_report(at(5100), at(5101));
        assert!(liveness.has_been_silent(at(4000), at(5200)));
        assert!(!liveness.has_been_silent(at(5150), at(5200)));
    }
}
