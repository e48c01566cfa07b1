//! A message that an operator reads where it lies: a dead letter, or a delayed job.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::envelope::{MAX_HEADERS, Received, header};
use super::outgoing::Outgoing;
use super::reader::Tag;
use super::values::long;
use crate::job::{DeathReason, Message, digest, random_id};

/// Where letters are looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Among {
    Dead,
    Delayed,
}

impl Among {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Dead => "dead letter",
            Self::Delayed => "delayed job",
        }
    }
}

pub(crate) struct Letter {
    /// Its own id, which no reading changes.
    pub letter: String,
    /// A digest of what it says. Two letters can have the same.
    pub fingerprint: String,
    pub job: Option<String>,
    pub id: Option<String>,
    /// One of ours, or the broker's own, such as `delivery_limit`.
    pub reason: String,
    pub error: String,
    pub attempts: u32,
    /// When it died, or is due, in RFC 3339.
    pub time: Option<String>,
    pub among: Among,
    /// Random, and so what tells it from a letter that says the same. Only our dead letters have one.
    pub(super) salt: Option<String>,
    pub(super) received: Received,
    pub(super) tag: Tag,
}

impl Letter {
    pub(super) fn dead(mut received: Received, tag: Tag) -> Self {
        let death = received.headers().deaths()[0].clone();
        if received.headers().get(header::ROUTING_KEY).is_none()
            && let Some(first_key) = death["routing-keys"][0].as_str()
            && let Some(message) = Arc::get_mut(&mut received.message)
        {
            first_key.clone_into(&mut message.routing_key);
        }
        let (headers, message) = (received.headers(), &received.message);
        let time = headers.text(header::DIED_AT).or_else(|| {
            let since = Duration::from_secs(u32::try_from(death["time"].as_u64()?).ok()?.into());
            Some(humantime::format_rfc3339(SystemTime::UNIX_EPOCH + since).to_string())
        });
        let job = headers.text(header::DEAD_JOB).or_else(|| message.own_headers.job.clone());
        let id = headers.text(header::DEAD_ID).or_else(|| message.properties.message_id.clone());
        let error = headers
            .text(header::ERROR)
            .unwrap_or_else(|| "RabbitMQ itself dead-lettered this message".to_owned());
        let [job_part, id_part, time_part] = [&job, &id, &time].map(bytes_of);
        let fingerprint = digest(&[job_part, id_part, time_part, error.as_bytes(), &message.body]);
        let salt = headers.text(header::LETTER);
        Self {
            letter: letter_id(&fingerprint, &salt),
            reason: headers
                .text(header::REASON)
                .unwrap_or_else(|| death["reason"].as_str().unwrap_or("unknown").to_owned()),
            attempts: headers.count(header::ATTEMPTS),
            among: Among::Dead,
            fingerprint,
            job,
            id,
            error,
            time,
            salt,
            received,
            tag,
        }
    }

    /// `has_place` says that it waits to return to the jobs that have their turn.
    pub(super) fn delayed(mut received: Received, tag: Tag, has_place: bool) -> Self {
        if !has_place && let Some(message) = Arc::get_mut(&mut received.message) {
            message.own_headers.place = None;
        }
        let (message, own_headers) = (&received.message, &received.message.own_headers);
        let reason = match (
            own_headers.deferrals,
            own_headers.attempts + own_headers.unrouted,
            own_headers.defer_replies,
        ) {
            (1.., ..) => "waiting",
            (_, 1.., _) => "retry",
            (.., 1..) => "deferred",
            _ => "scheduled",
        };
        // A job that was sent away from a busy key keeps the time at which it was first due.
        let due = own_headers.due.filter(|_| own_headers.deferrals == 0);
        let (job, id) = (own_headers.job.clone(), message.properties.message_id.clone());
        let counts =
            format!("{:?} {} {}", own_headers.due, own_headers.attempts, own_headers.deferrals);
        let fingerprint =
            digest(&[bytes_of(&job), bytes_of(&id), counts.as_bytes(), &message.body]);
        Self {
            letter: letter_id(&fingerprint, &None),
            reason: reason.to_owned(),
            error: own_headers.last_error.clone().unwrap_or_default(),
            attempts: own_headers.attempts,
            time: due.map(|due| humantime::format_rfc3339_millis(due).to_string()),
            among: Among::Delayed,
            salt: None,
            fingerprint,
            job,
            id,
            received,
            tag,
        }
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.received.message
    }

    /// False for the second half of a dead letter whose headers were too large.
    pub fn is_job(&self) -> bool {
        self.reason != DeathReason::Headers.as_str()
    }

    /// Whether a daemon has written its job and id on it.
    pub fn is_identified(&self) -> bool {
        !self.is_job() || self.received.headers().get(header::DEAD_JOB).is_some()
    }

    /// Headers that fill a frame leave no room for ours.
    pub(super) fn can_be_copied(&self) -> bool {
        self.received.headers().size() <= MAX_HEADERS
    }

    /// Gives it a new id, which holds once a copy has replaced it.
    pub(super) fn rename(&mut self) {
        self.salt = Some(random_id());
        self.letter = letter_id(&self.fingerprint, &self.salt);
    }

    pub(super) fn is_renamed(&self) -> bool {
        self.among == Among::Dead && self.salt != self.received.headers().text(header::LETTER)
    }

    /// What the broker noted goes into our headers, as it does not trust a client with its own.
    pub(super) fn copy(&self) -> Outgoing<'_> {
        let verdict = [
            (header::REASON, Some(&self.reason)),
            (header::ERROR, Some(&self.error)),
            (header::DIED_AT, self.time.as_ref()),
            (header::LETTER, self.salt.as_ref()),
        ];
        let verdict = verdict.into_iter().filter_map(|(name, text)| Some((name, long(text?))));
        Outgoing::same_dead_letter(&self.received).with(verdict)
    }
}

fn bytes_of(text: &Option<String>) -> &[u8] {
    text.as_deref().unwrap_or_default().as_bytes()
}

/// Letters and digits only, so that it is never taken for a flag, and a double click selects it.
fn letter_id(fingerprint: &str, salt: &Option<String>) -> String {
    digest(&[fingerprint.as_bytes(), bytes_of(salt)]).replace(['-', '_'], "0")
}
