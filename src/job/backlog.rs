//! What a job that has been set aside says about its backlog.

use std::fmt::{self, Display};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The most overflow queues of a work queue that get jobs. One of them is kept for the backlogs that share a queue.
pub(crate) const MAX_OVERFLOW_QUEUES: usize = 32;

/// Names a backlog, which is the jobs that wait for one thing, such as a key or a tenant's turn. Two builds may name
/// one backlog differently, which costs its jobs at most a further copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BacklogId(u64);

impl BacklogId {
    /// Stands for all the backlogs that have no overflow queue of their own, and so share one.
    pub const SHARED: Self = Self(0);

    pub fn of(awaited: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        awaited.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// The value of the header `leasehold-set-aside`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SetAside {
    pub backlog: BacklogId,
    pub at: SystemTime,
    /// When the work queue would at the latest have dropped the message, if that has a time to live there.
    pub expires: Option<SystemTime>,
}

impl SetAside {
    pub fn parse(text: &str) -> Option<Self> {
        let time = |word: &str| UNIX_EPOCH.checked_add(Duration::from_millis(word.parse().ok()?));
        let mut words = text.split(' ');
        Some(Self {
            backlog: BacklogId(u64::from_str_radix(words.next()?, 16).ok()?),
            at: time(words.next()?)?,
            expires: words.next().and_then(time),
        })
    }
}

impl Display for SetAside {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}", self.backlog.0)?;
        [self.at].into_iter().chain(self.expires).try_for_each(|time| {
            write!(
                formatter,
                " {}",
                time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_is_read_as_it_was_written_and_a_malformed_one_is_ignored() {
        let at = UNIX_EPOCH + Duration::from_millis(1_700_000_000_123);
        for expires in [None, Some(at + Duration::from_secs(1))] {
            let set_aside = SetAside { backlog: BacklogId::of("a key"), at, expires };
            assert_eq!(SetAside::parse(&set_aside.to_string()), Some(set_aside));
        }
        for malformed in ["", "ff", "x 1", "ff -1"] {
            assert_eq!(SetAside::parse(malformed), None, "{malformed:?}");
        }
    }
}
