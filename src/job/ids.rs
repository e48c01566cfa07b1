//! Makes short names: digests of data of any length, random ids and idempotency keys.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::digest::{Context, SHA256};

/// Returns the first 128 bits of the SHA-256 of `parts`, as 22 URL-safe characters. Each part is
/// preceded by its length, so that `["ab", "c"]` and `["a", "bc"]` differ.
pub(crate) fn digest(parts: &[&[u8]]) -> String {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    BASE64_URL_SAFE_NO_PAD.encode(&hash.finish().as_ref()[..16])
}

/// Makes up an id for a message that has none.
pub(crate) fn random_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

/// The values that make two messages the same job.
pub(crate) struct Identity<'a> {
    pub queue: &'a str,
    pub job: &'a str,
    pub id: &'a str,
    /// The body as it was sent, or `None` if the id comes from the job's `id` template. Without a template, two
    /// messages with one id and different bodies are two jobs.
    pub body: Option<&'a [u8]>,
}

impl Identity<'_> {
    pub fn idempotency_key(&self) -> String {
        let [queue, job, id] = [self.queue, self.job, self.id].map(str::as_bytes);
        digest(&[queue, job, id, self.body.unwrap_or_default()])
    }
}
