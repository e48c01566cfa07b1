//! What makes two messages one job.

use super::digest::digest;

pub(crate) struct Identity<'a> {
    pub queue: &'a str,
    pub job: &'a str,
    pub id: &'a str,
    /// The body as it was sent, unless the id comes from the job's `id` template.
    pub body: Option<&'a [u8]>,
}

impl Identity<'_> {
    /// The same for all copies of the job and for no other. Its follow-ups' ids begin with it.
    pub fn idempotency_key(&self) -> String {
        let [queue, job, id] = [self.queue, self.job, self.id].map(str::as_bytes);
        digest(&[queue, job, id, self.body.unwrap_or_default()])
    }
}
