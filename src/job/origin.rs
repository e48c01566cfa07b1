//! Says why leasehold has published a job, where that changes how the job is run or settled.

use std::fmt::{self, Display};

/// The longest name of a fan-in that is read, as any producer can set the header.
const MAX_NAME_LENGTH: usize = 64;

/// The value of the `leasehold-origin` header. A `Schedule` job takes its id from its message even if its config has
/// an `id`, and with Redis it is remembered for at least a day.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    Child { fan_in: String, index: usize },
    Then { fan_in: String },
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
