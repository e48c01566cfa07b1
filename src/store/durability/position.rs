//! What a session knows of how safe Redis's writes are: which of them Redis's replicas have, which
//! have survived a failover, and whether data has been lost. It does no I/O.
//!
//! A write is *confirmed* once Redis's replicas have it.

use serde::Deserialize;

/// A session asks about at most this many ended epochs. A job waits through far fewer.
const MAX_ENDED_EPOCHS: usize = 16;

/// Each call to Redis has a later position than all calls before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct Position {
    pub(in crate::store) epoch: u64,
    pub(in crate::store) token: u64,
}

impl Position {
    pub fn epoch(self) -> u64 {
        self.epoch
    }
}

/// What the answer to every call says of the namespace.
#[derive(Clone, Debug, Default, Deserialize)]
pub(in crate::store) struct NamespaceSummary {
    pub position: Position,
    /// The fleet's latest commit.
    pub commit: Position,
    /// A commit has set state in this namespace.
    pub has_state: bool,
    /// The reason why Redis counts as having lost data, or empty if it does not.
    pub loss: String,
    /// The names of the job types that have ever saved a checkpoint, with spaces between them.
    pub checkpointed_jobs: String,
}

/// What has become of the writes up to a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Replication {
    /// The writes are on all of Redis's replicas that we wait for.
    Confirmed,
    Pending,
    /// A failover or a restart has lost the writes.
    Undone,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Durability {
    /// The latest position that the session has seen.
    pub(in crate::store) seen: Position,
    /// The latest token of the current epoch that is confirmed, or 0.
    confirmed: u64,
    /// The earlier epochs, oldest first, each with the last of its tokens that Redis still has.
    ended_epochs: Vec<(u64, u64)>,
    /// The latest commit that is confirmed, and so may have been acked. Redis has lost data if it lacks this.
    pub(in crate::store) commit: Position,
    has_state: bool,
    loss: Option<String>,
}

impl Durability {
    pub fn epoch(&self) -> u64 {
        self.seen.epoch
    }

    /// Whether any confirmed commit has set state.
    pub fn has_state(&self) -> bool {
        self.has_state
    }

    /// If Redis has lost data, returns a text that says why jobs that need state wait, and what ends
    /// the wait.
    pub fn loss(&self) -> Option<String> {
        self.loss.as_ref().map(|cause| {
            format!(
                "Redis has lost data: {cause}. Jobs with keys wait until you restore the data, or run \
                 `leasehold state accept-loss`"
            )
        })
    }

    pub fn is_lost(&self) -> bool {
        self.loss.is_some()
    }

    pub fn replication(&self, position: Position) -> Replication {
        let is_confirmed = if position.epoch == self.seen.epoch {
            position.token <= self.confirmed
        } else if self
            .ended_epochs
            .iter()
            .any(|&(epoch, last)| epoch == position.epoch && position.token <= last)
        {
            // The write has survived into the current epoch, so any confirmation in that epoch covers it.
            self.confirmed > 0
        } else {
            return Replication::Undone;
        };
        if is_confirmed { Replication::Confirmed } else { Replication::Pending }
    }

    /// The epochs to ask about on a new connection.
    pub(in crate::store) fn known_epochs(&self) -> Vec<u64> {
        let ended = &self.ended_epochs[self.ended_epochs.len().saturating_sub(MAX_ENDED_EPOCHS)..];
        ended.iter().map(|&(epoch, _)| epoch).chain([self.seen.epoch]).collect()
    }

    /// Takes in the answer to a join, which has a last token for each of `known_epochs`.
    pub(in crate::store) fn note_join(
        &mut self,
        summary: &NamespaceSummary,
        last_tokens: Vec<u64>,
    ) {
        let epoch = summary.position.epoch;
        let known = self.known_epochs().into_iter().zip(last_tokens);
        self.ended_epochs = known.filter(|&(known, _)| known != epoch).collect();
        if epoch != self.seen.epoch {
            (self.seen, self.confirmed) = (summary.position, 0);
        }
        self.note_answer(summary);
    }

    /// Takes in the summary of a reply. A reply from an earlier epoch can come late, and says nothing
    /// of the current one.
    pub(in crate::store) fn note_answer(&mut self, summary: &NamespaceSummary) {
        if summary.position.epoch == self.seen.epoch && summary.position.token >= self.seen.token {
            self.seen = summary.position;
            self.loss = Some(summary.loss.clone()).filter(|cause| !cause.is_empty());
        }
    }

    /// Notes that Redis's replicas have all writes up to an answer.
    pub(in crate::store) fn note_confirmation(&mut self, summary: &NamespaceSummary) {
        if summary.position.epoch != self.seen.epoch || summary.position.token <= self.confirmed {
            return;
        }
        self.confirmed = summary.position.token;
        // While data is lost, the commit from before the loss is what a restored Redis must have.
        if summary.loss.is_empty() {
            (self.commit, self.has_state) = (summary.commit, summary.has_state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Replication::{Confirmed, Pending, Undone};
    use super::*;

    fn answer(epoch: u64, token: u64) -> NamespaceSummary {
        let position = Position { epoch, token };
        NamespaceSummary { position, commit: position, has_state: true, ..Default::default() }
    }

    fn of(durability: &Durability, epoch: u64, tokens: [u64; 3]) -> [Replication; 3] {
        tokens.map(|token| durability.replication(Position { epoch, token }))
    }

    #[test]
    fn a_write_counts_once_it_is_confirmed_and_a_failover_undoes_what_came_after_its_last_token() {
        let mut durability = Durability::default();
        durability.note_join(&answer(10, 11), vec![0]);
        durability.note_answer(&answer(10, 40));
        durability.note_confirmation(&answer(10, 20));
        assert_eq!(of(&durability, 10, [20, 30, 40]), [Confirmed, Pending, Pending]);

        durability.note_join(&answer(50, 51), vec![0, 30]);
        assert_eq!(of(&durability, 10, [20, 30, 40]), [Pending, Pending, Undone]);
        durability.note_confirmation(&answer(10, 40));
        durability.note_confirmation(&answer(50, 52));
        assert_eq!(of(&durability, 10, [20, 30, 40]), [Confirmed, Confirmed, Undone]);
    }

    #[test]
    fn commits_made_during_a_loss_do_not_replace_the_one_that_was_lost() {
        let mut durability = Durability::default();
        durability.note_join(&answer(10, 11), vec![0]);
        durability.note_confirmation(&answer(10, 20));

        let emptied = NamespaceSummary { loss: "it is empty".to_owned(), ..answer(50, 51) };
        durability.note_join(&emptied, vec![0, 0]);
        durability.note_confirmation(&emptied);

        assert!(durability.is_lost());
        assert_eq!(durability.commit, Position { epoch: 10, token: 20 });
    }
}
