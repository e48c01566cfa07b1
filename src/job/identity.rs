//! The values that make two messages the same job, and the idempotency key that is derived from them.

use super::digest::digest;

pub(crate) struct Identity<'a> {
    pub queue: &'a str,
    pub job: &'a str,
    pub id: &'a str,
    /// The body as it was sent, or `None` if the id comes from the job's `id` template. Without a template, two
    /// messages with one id and different bodies are two jobs.
    pub body: Option<&'a [u8]>,
}

impl Identity<'_> {
    /// A key that is the same for all copies of the job, and for no other job. The ids of the job's
    /// follow-ups begin with it.
    pub fn idempotency_key(&self) -> String {
        let [queue, job, id] = [self.queue, self.job, self.id].map(str::as_bytes);
        digest(&[queue, job, id, self.body.unwrap_or_default()])
    }
}
