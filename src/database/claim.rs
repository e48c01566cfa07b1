//! A job and its claim as the database knows them. Only digests of ids and keys reach it.

use std::time::Duration;

use serde_json::json;

use crate::job::{Keys, digest, random_id};

/// A claim whose replica has died is swept this long after its job's timeout.
const GRACE: Duration = Duration::from_secs(600);
/// PostgreSQL 13 reads an interval's seconds into 32 bits.
const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);

/// A job, by all that stands for it in the table `done`: its own record, then its former ones.
pub(crate) struct Subject {
    pub(super) records: Vec<String>,
}

/// The right of one run of a job to commit.
pub(crate) struct Claim {
    pub(super) subject: Subject,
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
        Self { records: distinct }
    }

    fn job(&self) -> &str {
        self.records.first().map_or("", String::as_str)
    }

    pub(super) fn revocation(&self, token: &str, is_final: bool) -> String {
        json!({ "token": token, "records": self.records, "is_final": is_final }).to_string()
    }

    pub(super) fn confirmation(&self, remember: Duration) -> String {
        json!({ "records": self.records, "remember": interval(remember) }).to_string()
    }
}

/// What a claim is for.
pub(crate) struct Terms<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub idempotency_key: &'a str,
    pub records: &'a [String],
    pub keys: &'a Keys,
    pub timeout: Duration,
    /// The most that the outputs may have.
    pub most_bytes: usize,
}

impl Claim {
    /// It is void until the database has issued it.
    pub fn new(terms: &Terms) -> Self {
        let (subject, token) = (Subject::new(terms.namespace, terms.records), random_id());
        let keys = |keys| in_namespace(terms.namespace, keys).collect::<Vec<_>>();
        let request = json!({
            "job": subject.job(),
            "token": token,
            "name": terms.name,
            "idempotency_key": terms.idempotency_key,
            "records": subject.records,
            "writes": keys(terms.keys.write()),
            "reads": keys(terms.keys.read()),
            "most_bytes": terms.most_bytes,
            "lasts": interval(terms.timeout + GRACE),
        });
        Self { request: request.to_string(), subject, token }
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// What the handler gives to `leasehold.commit`.
    pub fn text(&self) -> String {
        format!("{}.{}", self.subject.job(), self.token)
    }
}
