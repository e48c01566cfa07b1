//! Which of a message's priorities its queue tells apart.

/// From RabbitMQ 4.0, a quorum queue delivers a message of this priority or higher ahead of others.
const URGENT_IN_QUORUM_QUEUE: u8 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Priorities {
    /// The queue delivers its messages in their order.
    #[default]
    Ignored,
    /// A classic queue has this `x-max-priority`.
    UpTo(u8),
    /// The queue is a quorum queue, which needs no argument to tell urgent messages from others.
    UrgentOrNot,
}

impl Priorities {
    /// Ranks a message. One of a higher rank goes before those of a lower one.
    pub fn rank(self, priority: Option<u8>) -> u8 {
        let priority = priority.unwrap_or(0);
        match self {
            Self::Ignored => 0,
            Self::UpTo(highest) => priority.min(highest),
            Self::UrgentOrNot => (priority >= URGENT_IN_QUORUM_QUEUE).into(),
        }
    }
}
