//! Matches a redelivered first message with its earlier delivery. Such a message does not carry its
//! lineage, so Redis looks among the receipts of all messages with the same content.
//!
//! A *first* message is one as its producer sent it, and not a copy. An *effect* is a commit or a published
//! copy. A *holder* names one delivery, and a receipt's text is its delivery's *stem* followed by its kind.
//! The stem has the lineage, a time, the holder, and whether the message is a first one. `receipts.lua` lists the
//! kinds.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::delivery::{MatchRules, Receipt};
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::records::record::Outputs;

/// Once a match is undecided, the matches of all equal messages count as undecided for this long.
const UNDECIDED_FOR: Duration = Duration::from_millis(100);

/// The outcome of looking for a redelivered message's earlier delivery.
pub(crate) enum RedeliveryMatch {
    /// The receipt has the lineage of the earlier delivery now, or keeps its own if there was none.
    Found,
    /// Either this message or an equal one has had an effect. The outputs are those of that commit.
    MaybeDone(Outputs),
    /// The match must be tried again: a live replica holds an equal message, which may be this one, or
    /// Redis may lack receipts.
    Undecided,
}

impl Store {
    /// Looks for the earlier delivery of a message that has been redelivered. It is safe to repeat. This
    /// replica may have had that delivery, so [`Store::flush_receipts`] must come first.
    pub async fn match_redelivery(
        &self,
        receipt: &mut Receipt,
    ) -> Result<RedeliveryMatch, StoreError> {
        #[derive(Serialize)]
        #[serde(tag = "verb", rename = "match_redelivery")]
        struct MatchRequest<'a> {
            content: &'a str,
            id: &'a str,
            holder: &'a str,
            /// When this delivery's match was first undecided, in milliseconds on Redis's clock, or 0.
            since: u64,
            #[serde(skip_serializing_if = "Option::is_none")]
            known_id: Option<&'a str>,
            #[serde(flatten)]
            rules: MatchRules,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Matched {
            /// `None` means undecided.
            lineage: Option<String>,
            /// The time for the receipts' stem, or if undecided the `since` to ask with next.
            time: u64,
            is_maybe_done: bool,
            record: ByteBuf,
        }

        // A receipt names its lineage by a digest of the queue and the content, a space, and an id.
        let (content, id) = receipt.name.lineage.split_once(' ').unwrap_or_default();
        // A match reads the receipts of all equal messages, so those are matched one at a time.
        let matching = &self.0.session.receipts.matching;
        let lock = &matching[usize::from(content.bytes().next().unwrap_or(0)) % matching.len()];
        let mut undecided = lock.lock().await;
        if undecided
            .as_ref()
            .is_some_and(|(last, at)| last == content && at.elapsed() < UNDECIDED_FOR)
        {
            return Ok(RedeliveryMatch::Undecided);
        }
        // Redis adds a receipt when it matches, and its answer may be lost. So the flag is set first.
        let had_receipts = std::mem::replace(&mut receipt.may_have_receipts, true);
        let (holder, since, rules) = (&receipt.name.holder, receipt.undecided_since, receipt.rules);
        let known_id = receipt.known_lineage_id.as_deref();
        let matched: Matched =
            self.change_data(MatchRequest { content, id, holder, since, known_id, rules }).await?;
        let Some(lineage) = matched.lineage else {
            *undecided = Some((content.to_owned(), Instant::now()));
            (receipt.undecided_since, receipt.may_have_receipts) = (matched.time, had_receipts);
            return Ok(RedeliveryMatch::Undecided);
        };
        (receipt.name.lineage, receipt.name.time) = (lineage, matched.time);
        // Redis has added the receipt. It is noted here so that it can be added again after a failover.
        let kind = if matched.is_maybe_done { "doubted" } else { "held" };
        receipt.note_open(vec![format!("{} {kind}", receipt.name.stem())]);
        if !matched.is_maybe_done {
            return Ok(RedeliveryMatch::Found);
        }
        Ok(RedeliveryMatch::MaybeDone(Outputs::from_record(&matched.record).unwrap_or_default()))
    }
}
