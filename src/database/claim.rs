//! A job and its claim as the database knows them. Only digests of ids and keys reach it.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use crate::job::{Keys, Lineage, digest, random_id};

/// A claim whose replica has died is swept this long after its job's timeout.
const GRACE: Duration = Duration::from_secs(600);
/// PostgreSQL 13 reads an interval's seconds into 32 bits.
const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);

/// A job, by all that stands for it in the table `done`: its own record, then its former ones.
pub(crate) struct Subject {
    pub(super) records: Vec<String>,
    receipt: Option<Receipt>,
}

/// What tells one delivery of a job from a producer's new job with the same id. It is the SQL type
/// `leasehold.delivery`.
#[derive(Clone, Serialize)]
pub(crate) struct Receipt {
    lineage: String,
    content: String,
    is_copy: bool,
    is_replayed: bool,
    was_redelivered: bool,
}

impl Receipt {
    pub fn new(lineage: &Lineage, is_redelivered: bool) -> Self {
        Self {
            lineage: format!("{}.{}", lineage.content, lineage.id),
            content: lineage.content.clone(),
            is_copy: lineage.is_copy,
            is_replayed: lineage.is_replayed,
            // A match in Redis does not count, as an emptied Redis finds no earlier delivery.
            was_redelivered: is_redelivered || lineage.was_redelivered || lineage.is_unmatched,
        }
    }
}

/// The right of one run of a job to commit.
pub(crate) struct Claim {
    pub(super) subject: Subject,
    job_name: String,
    pub(super) token: String,
    /// The request that issues it.
    pub(super) request: String,
}

/// What the database remembers of a job's transaction.
#[derive(Debug)]
pub(crate) struct Commit {
    /// As it was then. The ids of the job's follow-ups begin with it.
    pub idempotency_key: String,
    /// The JSON that the handler gave to `leasehold.commit`.
    pub outputs: Option<String>,
    /// The handler made the call outside a transaction.
    pub is_autocommit: bool,
    /// The job's `remember` is over and its outputs were sent, so `outputs` has only its result.
    pub is_expired: bool,
}

/// What a claim had come to when it was revoked.
pub(crate) enum Revoked {
    Committed(Commit),
    /// The handler could have committed, and did not.
    Unused,
    Void,
}

fn in_namespace<'a>(namespace: &'a str, names: &'a [String]) -> impl Iterator<Item = String> {
    names.iter().map(|name| digest(&[namespace.as_bytes(), name.as_bytes()]))
}

fn interval(time: Duration) -> String {
    format!("{:.3} seconds", time.min(LONGEST).as_secs_f64())
}

impl Subject {
    /// `records` are the names of the job's records in Redis, its own first.
    pub fn new(namespace: &str, records: &[String]) -> Self {
        let mut distinct = Vec::new();
        for record in in_namespace(namespace, records) {
            if !distinct.contains(&record) {
                distinct.push(record);
            }
        }
        Self { records: distinct, receipt: None }
    }

    /// The job as one delivery of it sees it.
    pub fn with_receipt(self, receipt: Option<Receipt>) -> Self {
        Self { receipt, ..self }
    }

    fn job(&self) -> &str {
        self.records.first().map_or("", String::as_str)
    }

    pub(super) fn revocation(&self, token: &str, is_final: bool) -> String {
        let Self { records, receipt } = self;
        json!({ "token": token, "records": records, "delivery": receipt, "is_final": is_final })
            .to_string()
    }

    pub(super) fn confirmation(&self, remember: Duration) -> String {
        let Self { records, receipt } = self;
        json!({ "records": records, "delivery": receipt, "remember": interval(remember) })
            .to_string()
    }

    pub(super) fn release(&self) -> serde_json::Value {
        json!({ "records": self.records, "delivery": self.receipt })
    }
}

/// What a claim is for.
pub(crate) struct Terms<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub idempotency_key: &'a str,
    pub records: &'a [String],
    /// `leasehold try` has no delivery, and so no receipt.
    pub receipt: Option<Receipt>,
    pub keys: &'a Keys,
    pub timeout: Duration,
    /// The most that the outputs may have.
    pub most_bytes: usize,
}

impl Claim {
    /// It is void until the database has issued it.
    pub fn new(terms: &Terms) -> Self {
        let subject =
            Subject::new(terms.namespace, terms.records).with_receipt(terms.receipt.clone());
        let token = random_id();
        let keys = |keys| in_namespace(terms.namespace, keys).collect::<Vec<_>>();
        let request = json!({
            "job": subject.job(),
            "token": token,
            "name": terms.name,
            "idempotency_key": terms.idempotency_key,
            "records": subject.records,
            "delivery": subject.receipt,
            "writes": keys(terms.keys.write()),
            "reads": keys(terms.keys.read()),
            "most_bytes": terms.most_bytes,
            "lasts": interval(terms.timeout + GRACE),
        });
        Self { request: request.to_string(), subject, job_name: terms.name.to_owned(), token }
    }

    pub fn job_name(&self) -> &str {
        &self.job_name
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// What the handler gives to `leasehold.commit`.
    pub fn text(&self) -> String {
        format!("{}.{}", self.subject.job(), self.token)
    }
}
