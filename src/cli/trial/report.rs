//! What `try` prints: each part as it becomes known, or with `--json` one object at the end.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::cli::output;
use crate::config::{KeyExpiry, Period};
use crate::error::Error;
use crate::handler::encode_document;
use crate::job::{FollowUp, JobDocument, Publication, Reply, RetryAfter};

#[derive(Default, Serialize)]
pub(super) struct Report {
    #[serde(skip)]
    is_json: bool,
    committed: bool,
    /// The job that takes the message.
    pub job: Option<String>,
    document: Option<Box<RawValue>>,
    reply: Option<Box<RawValue>>,
    /// The last checkpoint that the handler has given.
    #[serde(skip_serializing_if = "Option::is_none")]
    checkpoint: Option<Box<RawValue>>,
    error: Option<String>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, ..Self::default() }
    }

    pub fn document(&mut self, document: &JobDocument) -> Result<(), Error> {
        self.show("keys: ", &to_raw_value(&document.keys).map_err(Error::other)?)?;
        // `seq` pairs a document with its reply, and a trial makes only one call.
        let seq = 1;
        let written: Box<RawValue> =
            serde_json::from_slice(&encode_document(document, seq)).map_err(Error::other)?;
        self.show("job:  ", &written)?;
        self.document = Some(written);
        Ok(())
    }

    pub fn reply(&mut self, reply: &Reply) -> Result<(), Error> {
        let written = describe(reply)?;
        self.show("reply:", &written)?;
        self.reply = Some(written);
        Ok(())
    }

    pub fn checkpoint(&mut self, checkpoint: &RawValue) -> Result<(), Error> {
        self.checkpoint = Some(checkpoint.to_owned());
        self.show("checkpoint:", checkpoint)
    }

    /// Prints the object for `--json`. `committed` says whether the daemon would have committed the job.
    pub fn finish(self, committed: &Result<bool, Error>) -> Result<(), Error> {
        if !self.is_json {
            return Ok(());
        }
        let error = committed.as_ref().err().map(Error::to_string);
        output::json(&Self { committed: matches!(committed, Ok(true)), error, ..self })
    }

    fn show(&self, label: &str, json: &RawValue) -> Result<(), Error> {
        if self.is_json { Ok(()) } else { output::json_line(&format!("{label} {json}")) }
    }
}

/// The reply as a handler would write it.
fn describe(reply: &Reply) -> Result<Box<RawValue>, Error> {
    #[derive(Serialize)]
    struct Next<'a> {
        job: &'a str,
        payload: &'a RawValue,
        delay: Period,
    }
    #[derive(Serialize)]
    #[serde(tag = "outcome", rename_all = "lowercase")]
    enum Shown<'a> {
        Done {
            state: &'a BTreeMap<String, Box<RawValue>>,
            #[serde(skip_serializing_if = "BTreeMap::is_empty")]
            state_expiry: BTreeMap<&'a String, KeyExpiry>,
            result: Option<&'a RawValue>,
            enqueue: Vec<Next<'a>>,
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            publish: &'a [Publication],
            #[serde(skip_serializing_if = "Option::is_none")]
            then: Option<Next<'a>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            results: Option<&'a [Box<RawValue>]>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            failed: Vec<serde_json::Value>,
        },
        Retry {
            error: &'a str,
            after: Option<Period>,
        },
        Reject {
            error: &'a str,
        },
        Defer {
            after: Option<Period>,
        },
        Unavailable {
            error: &'a str,
        },
    }

    fn next(next: &FollowUp) -> Next<'_> {
        Next { job: &next.job, payload: &next.payload, delay: Period(next.delay()) }
    }

    // A wait from HTTP's `Retry-After` can only lengthen the job's back-off. A back-off of zero is passed here, so the
    // report shows the wait that the handler asked for.
    let period = |after: RetryAfter| Period(after.given(Duration::ZERO));
    let shown = match reply {
        Reply::Done(done) => Shown::Done {
            state: &done.state,
            state_expiry: done
                .state_expiry
                .iter()
                .map(|(key, expiry)| (key, KeyExpiry(expiry.map(Period))))
                .collect(),
            result: done.result.as_deref(),
            enqueue: done.enqueue.iter().map(next).collect(),
            then: done.then.as_ref().map(|then| next(&then.job)),
            publish: &done.publish,
            // `each` has what a batch's reply says of its single jobs.
            results: done.each.as_ref().and_then(|each| each.results.as_deref()),
            failed: (done.each.iter().flat_map(|each| &each.failed))
                .map(|(index, reply)| describe_failure(*index, reply))
                .collect::<Result<_, _>>()?,
        },
        Reply::Retry { error, after } => Shown::Retry { error, after: after.map(period) },
        Reply::Defer { after } => Shown::Defer { after: after.map(period) },
        Reply::Unavailable { error } => Shown::Unavailable { error },
        Reply::Reject { error, .. } | Reply::TooLarge { error } => Shown::Reject { error },
    };
    to_raw_value(&shown).map_err(Error::other)
}

/// An entry of a batch's `failed`.
fn describe_failure(index: usize, reply: &Reply) -> Result<serde_json::Value, Error> {
    let mut entry: serde_json::Value =
        serde_json::from_str(describe(reply)?.get()).map_err(Error::other)?;
    entry["index"] = index.into();
    Ok(entry)
}
