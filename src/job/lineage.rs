//! A message's lineage, which tells its copies from other messages, even from equal ones.

use std::fmt::{self, Display};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ids::{digest, random_id};
use super::message::Message;

/// The longest part of a `leasehold-lineage` header that is read, as any producer can set one.
const MAX_PART_LENGTH: usize = 32;

/// Copies carry their lineage in the `leasehold-lineage` header.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Lineage {
    /// A digest of the first message. Equal messages have the same digest.
    pub content_digest: String,
    /// The id that all copies share. No other message has it, not even an equal one.
    pub id: String,
    /// Whether the lineage came in the header, so that another copy may exist.
    pub is_copy: bool,
    /// Whether the first message was redelivered, and is not yet matched with its earlier delivery.
    /// That delivery was given another lineage id, and Redis has yet to say which.
    pub is_unmatched: bool,
    /// Whether this message, or one that it is a copy of, was redelivered.
    pub was_redelivered: bool,
    /// Whether the message has been replayed from the dead letters.
    pub is_replayed: bool,
    /// When the message last went to the dead letters, in Unix milliseconds, or 0 if that is not known
    /// to have happened.
    pub died_at: u64,
    /// Whether this message or an equal one has had an effect, with nothing to tell which. The message then
    /// becomes a dead letter with the reason `maybe_done`.
    pub is_maybe_done: bool,
}

impl Lineage {
    /// Starts a new lineage for a message that carries none.
    pub fn begin(message: &Message, is_redelivered: bool) -> Self {
        let Message { body, headers, properties, routing_key, own_headers } = message;
        let origin = own_headers.origin.as_ref().map(ToString::to_string);
        let envelope =
            serde_json::to_vec(&(headers, properties, routing_key, &own_headers.job, origin));
        Self {
            content_digest: digest(&[&envelope.unwrap_or_default(), body]),
            id: new_id(),
            is_unmatched: is_redelivered,
            was_redelivered: is_redelivered,
            ..Self::default()
        }
    }

    /// The lineage of a job's follow-up at `index`. `parent` is the job's own lineage, as its receipt names it.
    /// The result is the same each time the follow-up is sent, so each sending counts as a copy. Here `content_digest`
    /// is made of `parent` and `index`, so no other message has it, and `id` is only a placeholder.
    pub fn of_follow_up(parent: &str, index: u64) -> Self {
        let content_digest = digest(&[parent.as_bytes(), &index.to_be_bytes()]);
        Self { content_digest, id: "0".to_owned(), is_copy: true, ..Self::default() }
    }

    /// The lineage of the message in a row of an outbox, which has a random text for this purpose. As with a follow-up,
    /// each sending counts as a copy.
    pub fn of_outbox_row(random_text: &str) -> Self {
        Self::of_follow_up(random_text, 0)
    }

    /// What a dead letter's lineage becomes when the letter is replayed.
    pub fn replayed(&self, died_at: u64) -> Self {
        Self {
            content_digest: self.content_digest.clone(),
            // The operator has decided that a `maybe_done` letter is not the message that committed.
            id: if self.is_maybe_done { digest(&[self.id.as_bytes()]) } else { self.id.clone() },
            is_copy: true,
            // A dead letter that is no copy was dead-lettered by RabbitMQ itself, after a delivery with
            // another id.
            is_unmatched: self.is_unmatched || !self.is_copy,
            was_redelivered: self.was_redelivered,
            is_replayed: true,
            died_at,
            is_maybe_done: false,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let mut part = || {
            let is_name = |word: &&str| {
                let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
                (1..=MAX_PART_LENGTH).contains(&word.len()) && word.bytes().all(is_plain)
            };
            words.next().filter(is_name).map(str::to_owned)
        };
        let (content_digest, id) = (part()?, part()?);
        let has = |flag| words.clone().any(|word| word == flag);
        let died_at = words.clone().find_map(|word| word.strip_prefix("replayed=")?.parse().ok());
        Some(Self {
            content_digest,
            id,
            is_copy: true,
            is_unmatched: has("unmatched"),
            was_redelivered: has("redelivered"),
            is_replayed: died_at.is_some(),
            died_at: died_at.unwrap_or(0),
            is_maybe_done: has("maybe_done"),
        })
    }
}

impl Display for Lineage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.content_digest, self.id)?;
        if self.is_replayed {
            write!(formatter, " replayed={}", self.died_at)?;
        }
        if self.is_unmatched {
            formatter.write_str(" unmatched")?;
        }
        if self.was_redelivered {
            formatter.write_str(" redelivered")?;
        }
        if self.is_maybe_done {
            formatter.write_str(" maybe_done")?;
        }
        Ok(())
    }
}

/// Joins a random prefix for the process and a counter, which is cheaper than a random id for each
/// message.
fn new_id() -> String {
    const PROCESS_PREFIX_LENGTH: usize = 12;
    static PROCESS: LazyLock<String> = LazyLock::new(|| digest(&[random_id().as_bytes()]));
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    format!("{}{:x}", &PROCESS[..PROCESS_PREFIX_LENGTH], SERIAL.fetch_add(1, Ordering::Relaxed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_messages_share_their_content_and_not_their_id() {
        let message = Message { body: b"1".to_vec(), ..Message::default() };
        let [one, equal] = [(); 2].map(|()| Lineage::begin(&message, false));
        let other = Lineage::begin(&Message { routing_key: "k".into(), ..message }, false);

        assert_eq!(one.content_digest, equal.content_digest);
        assert_ne!(one.id, equal.id);
        assert_ne!(one.content_digest, other.content_digest);
    }

    #[test]
    fn the_header_gives_a_copy_the_same_lineage_and_a_malformed_one_gives_none() {
        let lineage = Lineage::begin(&Message::default(), true).replayed(7);

        assert_eq!(Lineage::parse(&lineage.to_string()), Some(lineage));
        for malformed in ["", "a", "a  b", "a b\n", &format!("a {}", "b".repeat(33))] {
            assert_eq!(Lineage::parse(malformed), None, "{malformed:?}");
        }
    }
}
