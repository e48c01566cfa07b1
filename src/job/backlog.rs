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
}

impl SetAside {
    pub fn parse(text: &str) -> Option<Self> {
        let (backlog, milliseconds) = text.split_once(' ')?;
        Some(Self {
            backlog: BacklogId(u64::from_str_radix(backlog, 16).ok()?),
            at: UNIX_EPOCH.checked_add(Duration::from_millis(milliseconds.parse().ok()?))?,
        })
    }
}

impl Display for SetAside {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since_epoch = self.at.duration_since(UNIX_EPOCH).unwrap_or_default();
        write!(formatter, "{:x} {}", self.backlog.0, since_epoch.as_millis())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_is_read_as_it_was_written_and_a_malformed_one_is_ignored() {
        let at = UNIX_EPOCH + Duration::from_millis(1_700_000_000_123);
        let set_aside = SetAside { backlog: BacklogId::of("a key"), at };

        assert_eq!(SetAside::parse(&set_aside.to_string()), Some(set_aside));
        for malformed in ["", "ff", "x 1", "ff -1", "ff 1 2"] {
            assert_eq!(SetAside::parse(malformed), None, "{malformed:?}");
        }
    }
}
