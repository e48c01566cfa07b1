//! How long a busy replica pauses between the statements that issue or revoke claims. There is no I/O here.
//!
//! A statement costs the database much the same for one request as for several, so a pause lets more jobs share each one,
//! and leaves that time to the handlers' transactions. But a job keeps its slot and its keys while it waits. So a pause
//! is kept small against the time that the job takes anyway.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;

/// No pause is made that would be shorter than this, as a timer could not keep it.
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// A statement that takes longer than this has probably waited for a lock or for a distant server, which says nothing of
/// the database's load.
const MAX_STATEMENT_TIME: Duration = Duration::from_millis(4);
/// A longer pause would save little more.
const MAX_PAUSE: Duration = Duration::from_millis(8);

/// How long to wait after a statement that `took` so long for so many requests. `run_time` is that of the quickest of
/// their jobs.
///
/// The claims of one key come one at a time, and so do their revocations, so these alone never cause a pause.
pub(super) fn pause_after(
    took: Duration,
    served: usize,
    waiting: usize,
    run_time: Duration,
) -> Option<Duration> {
    // If statements would follow each other without a gap, a pause of their own length halves their number.
    let as_long = if waiting > 0 { took.min(MAX_STATEMENT_TIME) } else { Duration::ZERO };
    let pause = as_long.max(run_time / 4).min(MAX_PAUSE);
    (served > 1 && pause >= MIN_PAUSE).then_some(pause)
}

/// For each job's name, the moving average of the time from the issue of a claim to its revocation.
#[derive(Default)]
pub(super) struct RunTimes(Mutex<HashMap<String, Duration>>);

impl RunTimes {
    pub fn of(&self, job: &str) -> Duration {
        self.0.lock().get(job).copied().unwrap_or_default()
    }

    pub fn note(&self, job: &str, run_time: Duration) {
        // One very slow run must not make quick jobs pause.
        let average = (self.of(job) * 7 + run_time.min(MAX_PAUSE * 8)) / 8;
        self.0.lock().insert(job.to_owned(), average);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_queue_pauses_and_never_for_long() {
        let (millis, quick) = (Duration::from_millis, Duration::ZERO);
        assert_eq!(pause_after(millis(2), 3, 1, quick), Some(millis(2)));
        assert_eq!(pause_after(millis(900), 3, 1, quick), Some(MAX_STATEMENT_TIME));
        assert_eq!(pause_after(millis(2), 1, 1, millis(900)), None);
        assert_eq!(pause_after(millis(2), 3, 0, quick), None);
        assert_eq!(pause_after(millis(1) / 5, 3, 1, quick), None);
        assert_eq!(pause_after(millis(1), 3, 0, millis(20)), Some(millis(5)));
        assert_eq!(pause_after(millis(1), 3, 0, millis(900)), Some(MAX_PAUSE));
    }
}
