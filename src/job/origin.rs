//! Says why leasehold has published a job, where that changes how the job is run or settled.
//!
//! A *fan-in* is a set of follow-ups, its *children*, and a `then` job that runs when all have ended.

use std::fmt::{self, Display};

/// The longest name of a fan-in that is read, as any producer can set the header.
const MAX_NAME_LENGTH: usize = 64;

/// The value of the `leasehold-origin` header.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    /// The job is one of the follow-ups that this fan-in waits for.
    Child { fan_in: String, index: usize },
    /// The job runs when all children of this fan-in have ended.
    Then { fan_in: String },
    /// One of the config's schedules has published the job.
    Schedule,
}

impl Origin {
    pub fn parse(text: &str) -> Option<Self> {
        let name = |name: &str| (name.len() <= MAX_NAME_LENGTH).then(|| name.to_owned());
        // No valid value has a fourth word, so the rest need not be split.
        match text.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["child", fan_in, index] => {
                Some(Self::Child { fan_in: name(fan_in)?, index: index.parse().ok()? })
            }
            ["then", fan_in] => Some(Self::Then { fan_in: name(fan_in)? }),
            ["schedule"] => Some(Self::Schedule),
            _ => None,
        }
    }
}

impl Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Child { fan_in, index } => write!(formatter, "child {fan_in} {index}"),
            Self::Then { fan_in } => write!(formatter, "then {fan_in}"),
            Self::Schedule => formatter.write_str("schedule"),
        }
    }
}
