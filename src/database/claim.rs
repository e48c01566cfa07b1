//! A job and its claim as the database knows them, and the JSON requests that the schema's
//! functions take. The database is sent only digests of a job's id and keys.

use std::slice;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;

use crate::config::Config;
use crate::job::{JobDocument, Lineage, digest, random_id};

/// A claim whose replica has died is deleted this long after its job's timeout.
const SWEEP_GRACE: Duration = Duration::from_secs(600);
/// The longest interval that is sent, as PostgreSQL 13 reads an interval's seconds into 32 bits.
const MAX_INTERVAL: Duration = Duration::from_secs(i32::MAX as u64);

/// What identifies a job in the database.
pub(crate) struct JobRows {
    /// The digests under which the table `done` may know the job: that of its own record, and then
    /// those of the records under the job's former names.
    pub(super) records: Vec<String>,
    receipt: Option<Receipt>,
}

/// What tells one delivery of a job from a producer's new job with the same id. This is the SQL
/// type `leasehold.delivery`.
#[derive(Clone, Serialize)]
pub(crate) struct Receipt {
    lineage: String,
    /// A digest of the message as its producer sent it. Equal messages share it, but not a lineage.
    content: String,
    is_copy: bool,
    /// The message has been replayed from the dead letters.
    is_replayed: bool,
    /// This message, or one that it is a copy of, was redelivered.
    was_redelivered: bool,
}

impl Receipt {
    pub fn new(lineage: &Lineage, is_redelivered: bool) -> Self {
        Self {
            lineage: format!("{}.{}", lineage.content_digest, lineage.id),
            content: lineage.content_digest.clone(),
            is_copy: lineage.is_copy,
            is_replayed: lineage.is_replayed,
            // A first message gets a new lineage id at each delivery, and `is_unmatched` says that its earlier id is
            // not known. Besides a redelivery, that holds for a replayed letter that RabbitMQ itself dead-lettered, as
            // at its delivery limit, since no replica wrote a lineage on it. A redelivery counts even if Redis has
            // found no earlier delivery, as an emptied Redis never finds one.
            was_redelivered: is_redelivered || lineage.was_redelivered || lineage.is_unmatched,
        }
    }
}

/// The right of one call of a handler to commit, for one job or for a batch.
pub(crate) struct Claim {
    /// The call's jobs, in their order.
    pub(super) jobs: Vec<JobRows>,
    /// A batch has a row of its own in the table `claims`, which has the keys of all its jobs.
    pub(super) batch: Option<JobRows>,
    job_name: String,
    pub(super) token: String,
    /// The JSON requests that issue the claim, with commas between them.
    pub(super) requests: String,
    pub(super) issued_at: OnceLock<Instant>,
}

/// A request to `leasehold.claim`. Its fields are columns of the table `claims`, and the job's delivery.
#[derive(Serialize)]
struct ClaimRequest<'a> {
    job: &'a str,
    token: &'a str,
    name: &'a str,
    idempotency_key: String,
    records: &'a [String],
    delivery: Option<&'a Receipt>,
    writes: &'a [String],
    reads: &'a [String],
    most_bytes: usize,
    lasts: &'a str,
    remember: Option<&'a str>,
    batch: Option<Vec<&'a str>>,
}

/// What the database remembers of a job's transaction.
#[derive(Debug)]
pub(crate) struct CommittedTransaction {
    /// The job's idempotency key when it committed. The ids of the job's follow-ups begin with it.
    pub idempotency_key: String,
    /// The JSON that the handler gave to `leasehold.commit`.
    pub outputs: Option<String>,
    /// Whether the handler called `leasehold.commit` outside a transaction.
    pub is_autocommit: bool,
    /// Whether the job's `remember` is over. Its outputs were sent, so `outputs` has only its
    /// result.
    pub is_expired: bool,
    /// Whether the job's `remember` has begun. It begins with the commit if that stores no messages.
    pub is_confirmed: bool,
    /// Whether another job of the same batch has messages that are not known to have been sent.
    pub awaits_sender: bool,
}

/// What the database says of one job when its claim is revoked.
pub(crate) enum RevokeAnswer {
    Committed(CommittedTransaction),
    /// The job's batch has committed without it. This is the JSON of its entry in `failed`.
    Failed(String),
    /// The handler could have committed, and did not.
    Unused,
    /// The claim could no longer commit, as a later claim had replaced it or the database had lost
    /// it.
    Void,
}

fn namespaced_digests<'a>(namespace: &'a str, names: &'a [String]) -> impl Iterator<Item = String> {
    names.iter().map(|name| digest(&[namespace.as_bytes(), name.as_bytes()]))
}

fn interval(time: Duration) -> String {
    format!("{:.3} seconds", time.min(MAX_INTERVAL).as_secs_f64())
}

impl JobRows {
    /// Identifies a job by `records`, the names of its records in Redis, with its own first.
    pub fn new(namespace: &str, records: &[String]) -> Self {
        let mut distinct = Vec::new();
        for record in namespaced_digests(namespace, records) {
            if !distinct.contains(&record) {
                distinct.push(record);
            }
        }
        Self { records: distinct, receipt: None }
    }

    /// Adds the receipt of the delivery that the requests are made for.
    pub fn with_receipt(self, receipt: Option<Receipt>) -> Self {
        Self { receipt, ..self }
    }

    pub(super) fn own_record(&self) -> &str {
        self.records.first().map_or("", String::as_str)
    }

    /// Makes the request that revokes the claim `token`, or with `is_final` any claim of the job.
    /// `is_final` is for a job that is ending without a commit, so that no earlier run of it can commit later.
    pub(super) fn revoke_request(&self, token: &str, is_final: bool) -> String {
        let Self { records, receipt } = self;
        json!({ "token": token, "records": records, "delivery": receipt, "is_final": is_final })
            .to_string()
    }

    pub(super) fn confirm_request(&self, remember: Duration) -> String {
        let Self { records, receipt } = self;
        json!({ "records": records, "delivery": receipt, "remember": interval(remember) })
            .to_string()
    }

    pub(super) fn receipt_release_request(&self) -> serde_json::Value {
        json!({ "records": self.records, "delivery": self.receipt })
    }
}

impl Claim {
    /// Makes a claim with a new token, for the call that has this document. `jobs` identifies each of its jobs. The claim
    /// is void until the database has issued it.
    pub fn new(document: &JobDocument, jobs: Vec<JobRows>, config: &Config) -> Self {
        let (settings, token) = (&config.jobs[&*document.job], random_id());
        let digests = |keys| namespaced_digests(&config.namespace, keys).collect::<Vec<_>>();
        let (writes, reads) = (digests(document.keys.write()), digests(document.keys.read()));
        let lasts = interval(*settings.timeout + SWEEP_GRACE);
        // A short `remember` can end before the claim is revoked, and only a receipt then shows that the job has committed.
        // So a job with no receipt, as under `leasehold try`, gets its expiry when it is confirmed.
        let has_receipts = jobs.iter().all(|job| job.receipt.is_some());
        let remember = has_receipts.then(|| interval(settings.remember()));
        let of_call = || ClaimRequest {
            job: "",
            token: &token,
            name: &document.job,
            idempotency_key: String::new(),
            records: &[],
            delivery: None,
            writes: &writes,
            reads: &reads,
            most_bytes: config.bounds.reply.0,
            lasts: &lasts,
            remember: remember.as_deref(),
            batch: None,
        };

        let is_batch = !document.jobs.is_empty();
        let batch = is_batch.then(|| JobRows::new(&config.namespace, slice::from_ref(&token)));
        let of_batch = batch.iter().map(|batch| ClaimRequest {
            job: batch.own_record(),
            batch: Some(jobs.iter().map(JobRows::own_record).collect()),
            ..of_call()
        });
        let documents = if is_batch { &document.jobs } else { slice::from_ref(document) };
        let of_jobs = jobs.iter().zip(documents).map(|(job, document)| ClaimRequest {
            job: job.own_record(),
            idempotency_key: document.idempotency_key(),
            records: &job.records,
            delivery: job.receipt.as_ref(),
            writes: if is_batch { &[] } else { &writes },
            reads: if is_batch { &[] } else { &reads },
            ..of_call()
        });
        let to_json = |request| serde_json::to_string(&request).unwrap_or_default();
        let requests = of_batch.chain(of_jobs).map(to_json).collect::<Vec<_>>().join(",");
        Self {
            requests,
            jobs,
            batch,
            job_name: document.job.to_string(),
            token,
            issued_at: OnceLock::new(),
        }
    }

    pub fn job_name(&self) -> &str {
        &self.job_name
    }

    pub fn jobs(&self) -> &[JobRows] {
        &self.jobs
    }

    /// The claim's rows, in the order in which `leasehold.commit` locks them.
    fn rows(&self) -> impl Iterator<Item = &JobRows> {
        self.batch.iter().chain(&self.jobs)
    }

    /// Returns the text that the handler gives to `leasehold.commit`.
    pub fn text(&self) -> String {
        format!("{}.{}", self.rows().next().map_or("", JobRows::own_record), self.token)
    }

    /// The JSON requests that revoke the claim, with commas between them.
    pub(super) fn revoke_requests(&self) -> String {
        let is_final = false;
        let requests = self.rows().map(|row| row.revoke_request(&self.token, is_final));
        requests.collect::<Vec<_>>().join(",")
    }
}
