//! A letter, with the details that an operator is shown.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::browser::MessageHandle;
use crate::broker::message::headers::{MAX_HEADER_BYTES, header};
use crate::broker::message::incoming::IncomingMessage;
use crate::broker::message::values::long_string;
use crate::broker::publish::outgoing::OutgoingMessage;
use crate::job::{DeathReason, Message, digest, random_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LetterKind {
    Dead,
    Delayed,
}

impl LetterKind {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Dead => "dead letter",
            Self::Delayed => "delayed job",
        }
    }
}

pub(crate) struct Letter {
    /// The letter's own id, a digest of `fingerprint` and `random_id_part`. It is the same however often it is read.
    pub letter_id: String,
    /// A digest of the letter's content. Two letters can have the same fingerprint.
    pub fingerprint: String,
    pub job: Option<String>,
    pub job_id: Option<String>,
    /// The framework's own id, if the job runs a task of Celery or Dramatiq. Only a reader with the config can set it.
    pub task_id: Option<String>,
    /// Why the job died or waits: a reason of ours, or the broker's own, such as `delivery_limit`.
    pub reason: String,
    pub error: String,
    pub attempts: u32,
    /// When the job died, or is due, in RFC 3339.
    pub time: Option<String>,
    pub kind: LetterKind,
    /// A random text that tells apart letters of equal content. Only dead letters that we wrote have one, and a copy
    /// keeps it.
    pub(super) random_id_part: Option<String>,
    pub(super) incoming: IncomingMessage,
    pub(super) handle: MessageHandle,
}

impl Letter {
    pub(super) fn dead(mut incoming: IncomingMessage, handle: MessageHandle) -> Self {
        let last_death = incoming.headers().deaths()[0].clone();
        // Dead-lettering replaces the routing key. Unless a header of ours has the original, the broker's entry does.
        if incoming.headers().get(header::ROUTING_KEY).is_none()
            && let Some(first_key) = last_death["routing-keys"][0].as_str()
            && let Some(message) = Arc::get_mut(&mut incoming.message)
        {
            first_key.clone_into(&mut message.routing_key);
        }
        let (headers, message) = (incoming.headers(), &incoming.message);
        let time = headers.text(header::DIED_AT).or_else(|| {
            let seconds = u32::try_from(last_death["time"].as_u64()?).ok()?;
            let since = Duration::from_secs(seconds.into());
            Some(humantime::format_rfc3339(SystemTime::UNIX_EPOCH + since).to_string())
        });
        let job = headers.text(header::DEAD_JOB).or_else(|| message.own_headers.job.clone());
        let id = headers.text(header::DEAD_ID).or_else(|| message.properties.message_id.clone());
        let error = headers
            .text(header::ERROR)
            .unwrap_or_else(|| "RabbitMQ itself dead-lettered this message".to_owned());
        let [job_part, id_part, time_part] = [&job, &id, &time].map(bytes_of);
        let fingerprint = digest(&[job_part, id_part, time_part, error.as_bytes(), &message.body]);
        let random_id_part = headers.text(header::LETTER);
        Self {
            letter_id: letter_id(&fingerprint, &random_id_part),
            reason: headers
                .text(header::REASON)
                .unwrap_or_else(|| last_death["reason"].as_str().unwrap_or("unknown").to_owned()),
            attempts: headers.count(header::ATTEMPTS),
            kind: LetterKind::Dead,
            fingerprint,
            job,
            job_id: id,
            task_id: None,
            error,
            time,
            random_id_part,
            incoming,
            handle,
        }
    }

    pub(super) fn delayed(incoming: IncomingMessage, handle: MessageHandle) -> Self {
        let (message, own_headers) = (&incoming.message, &incoming.message.own_headers);
        // The operator sees "waiting" for a job that a replica has deferred, and "deferred" only if its handler asked.
        let reason = if own_headers.deferrals > 0 {
            "waiting"
        } else if own_headers.attempts + own_headers.unrouted_count > 0 {
            "retry"
        } else if own_headers.defer_replies > 0 {
            "deferred"
        } else {
            "scheduled"
        };
        // A job that was deferred for a busy key keeps the time at which it was first due, so that
        // time is not shown.
        let due = own_headers.due.filter(|_| own_headers.deferrals == 0);
        let (job, id) = (own_headers.job.clone(), message.properties.message_id.clone());
        let counts =
            format!("{:?} {} {}", own_headers.due, own_headers.attempts, own_headers.deferrals);
        let fingerprint =
            digest(&[bytes_of(&job), bytes_of(&id), counts.as_bytes(), &message.body]);
        Self {
            letter_id: letter_id(&fingerprint, &None),
            reason: reason.to_owned(),
            error: own_headers.last_error.clone().unwrap_or_default(),
            attempts: own_headers.attempts,
            time: due.map(|due| humantime::format_rfc3339_millis(due).to_string()),
            kind: LetterKind::Delayed,
            random_id_part: None,
            fingerprint,
            job,
            job_id: id,
            task_id: None,
            incoming,
            handle,
        }
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.incoming.message
    }

    /// Whether the letter holds a job. A message whose headers are too large dies as two letters, and the second
    /// has only those headers.
    pub fn is_job(&self) -> bool {
        self.reason != DeathReason::Headers.as_str()
    }

    /// Whether a replica has written the job's name and id on the letter, or the letter has no job to name.
    pub fn is_identified(&self) -> bool {
        !self.is_job() || self.incoming.headers().get(header::DEAD_JOB).is_some()
    }

    /// A letter cannot be copied if its headers fill a frame, and so leave no room for ours.
    pub(super) fn can_be_copied(&self) -> bool {
        self.incoming.headers().size() <= MAX_HEADER_BYTES
    }

    /// Gives the letter a new id, which lasts once a copy has replaced the letter.
    pub(super) fn assign_new_id(&mut self) {
        self.random_id_part = Some(random_id());
        self.letter_id = letter_id(&self.fingerprint, &self.random_id_part);
    }

    pub(super) fn has_new_id(&self) -> bool {
        self.kind == LetterKind::Dead
            && self.random_id_part != self.incoming.headers().text(header::LETTER)
    }

    /// Builds the copy that replaces a dead letter. The broker's notes on the death go into our
    /// headers, as the broker does not trust a client with its own.
    pub(super) fn copy(&self) -> OutgoingMessage<'_> {
        let death_headers = [
            (header::REASON, Some(&self.reason)),
            (header::ERROR, Some(&self.error)),
            (header::DIED_AT, self.time.as_ref()),
            (header::LETTER, self.random_id_part.as_ref()),
        ];
        let death_headers =
            death_headers.into_iter().filter_map(|(name, text)| Some((name, long_string(text?))));
        OutgoingMessage::copy_of_dead_letter(&self.incoming).with_headers(death_headers)
    }
}

fn bytes_of(text: &Option<String>) -> &[u8] {
    text.as_deref().unwrap_or_default().as_bytes()
}

/// An id has only ASCII letters and digits, so that it is never taken for a flag, and a double
/// click selects it.
fn letter_id(fingerprint: &str, random_id_part: &Option<String>) -> String {
    digest(&[fingerprint.as_bytes(), bytes_of(random_id_part)]).replace(['-', '_'], "0")
}
