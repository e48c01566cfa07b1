//! Sending jobs, and getting their results.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::Client;
use crate::broker::{AnswerKind, NewJob, check_headers};
use crate::database::Subject;
use crate::decode::decode;
use crate::error::{Error, ErrorKind};
use crate::handler::read_outputs;
use crate::job::{MAX_DELAY, MAX_MESSAGE_ID, random_id};
use crate::store::record_name;

/// A broker under a resource alarm would keep us waiting for good.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(45);

/// A job that is done.
pub(super) struct Remembered {
    /// Unknown if only its database remembers it.
    pub at: Option<SystemTime>,
    pub result: Box<RawValue>,
}

/// A job that is ready to send; see [`Client::job`].
#[must_use]
pub struct Submission<'a> {
    client: &'a Client,
    job: &'a str,
    payload: String,
    message_id: String,
    headers: Vec<(String, String)>,
    delay: Duration,
    traceparent: Option<String>,
}

impl Client {
    /// Prepares a job of the config's for sending.
    pub fn job<'a>(
        &'a self,
        name: &'a str,
        payload: &(impl Serialize + ?Sized),
    ) -> Result<Submission<'a>, Error> {
        self.job_config(name)?;
        let payload = serde_json::to_string(payload)
            .map_err(|cause| Error::invalid(format!("the payload is not JSON: {cause}")))?;
        Ok(Submission {
            client: self,
            job: name,
            payload,
            message_id: random_id(),
            headers: Vec::new(),
            delay: Duration::ZERO,
            traceparent: None,
        })
    }

    /// The result of the job that was last done with this id, while it is remembered.
    pub async fn result<T: DeserializeOwned>(
        &self,
        job: &str,
        id: &str,
    ) -> Result<Option<T>, Error> {
        let done = self.remembered(job, id).await?;
        done.map(|done| read_result(done.result.get().as_bytes())).transpose()
    }

    pub(super) async fn remembered(
        &self,
        job: &str,
        id: &str,
    ) -> Result<Option<Remembered>, Error> {
        let settings = self.job_config(job)?;
        let names = self.config().names_of(job).into_iter();
        let records: Vec<_> = names.map(|(queue, job)| record_name(queue, job, id, None)).collect();
        for record in &records {
            if let Some(record) = self.store().await?.read_dated_record(record).await? {
                // It tells when its job started and when it expires, and `remember` may have changed.
                let started = Duration::from_micros(record.token);
                let done = record.expires.saturating_sub(settings.remember());
                let at = SystemTime::UNIX_EPOCH + done.clamp(started, started + *settings.timeout);
                return Ok(Some(Remembered {
                    at: Some(at),
                    result: record.outputs.result().to_owned(),
                }));
            }
        }
        // Redis may have lost the record, or the replica may have died before it wrote one.
        let Some((name, database)) = self.database_of(settings) else { return Ok(None) };
        let found = database.find(&Subject::new(&self.config().namespace, &records)).await;
        let Some(commit) = found.map_err(|error| Error::of_database(name, &error))? else {
            return Ok(None);
        };
        let outputs =
            read_outputs(commit.outputs.as_deref().unwrap_or("{}")).map_err(Error::other)?;
        let result = outputs.result.as_deref().unwrap_or(RawValue::NULL).to_owned();
        Ok(Some(Remembered { at: None, result }))
    }

    /// Sends checked submissions of one job and one delay, in order, with their confirms pipelined.
    pub(crate) async fn publish(
        &self,
        submissions: &[Submission<'_>],
        reply_to: Option<&str>,
    ) -> Result<(), Error> {
        let Some(first) = submissions.first() else { return Ok(()) };
        let jobs: Vec<_> =
            submissions.iter().map(|submission| submission.as_new_job(reply_to)).collect();
        let publishing =
            self.broker().enqueue(&self.job_config(first.job)?.queue, &jobs, first.delay);
        let blocked = "RabbitMQ has not confirmed the job, and may yet take it; run `rabbitmq-diagnostics alarms`";
        Ok(timeout(PUBLISH_TIMEOUT, publishing)
            .await
            .map_err(|_| Error::new(ErrorKind::Unavailable, blocked))??)
    }
}

fn read_result<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|cause| {
        Error::invalid(format!("the result is not of the type asked for: {cause}"))
    })
}

impl Submission<'_> {
    /// Sets the message id, which is the job's id unless its config has an `id`. By default it is random.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { message_id: id.into(), ..self }
    }

    /// Has the job wait in the broker first, for up to 30 days.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Has the job wait in the broker until `time`, which is at most 30 days away.
    pub fn at(self, time: SystemTime) -> Self {
        self.delay(time.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Adds a header, for templates and the handler.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Makes the job part of the trace that this W3C `traceparent` names.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }

    pub(crate) fn as_new_job<'a>(&'a self, reply_to: Option<&'a str>) -> NewJob<'a> {
        NewJob {
            headers: &self.headers,
            reply_to,
            traceparent: self.traceparent.as_deref(),
            ..NewJob::new(self.job, &self.message_id, &self.payload)
        }
    }

    /// Refuses what a daemon would send straight to the dead letters. Returns the job's id.
    pub(crate) fn check(&self) -> Result<String, Error> {
        if !(1..=MAX_MESSAGE_ID).contains(&self.message_id.len()) || self.message_id.contains('\0')
        {
            return Err(Error::invalid(format!(
                "an id must be 1 to {MAX_MESSAGE_ID} bytes long, with no NUL"
            )));
        }
        if self.delay > MAX_DELAY {
            return Err(Error::invalid("a delay can be at most 30 days"));
        }
        check_headers(&self.headers).map_err(Error::invalid)?;
        let message = self.as_new_job(None).as_received(&self.client.job_config(self.job)?.queue);
        let decoded = decode(self.client.config(), self.job, &message);
        decoded.map(|decoded| decoded.id.to_string()).map_err(|death| Error::invalid(death.error))
    }

    /// Sends the job, and returns its id once the broker has confirmed it.
    pub async fn enqueue(self) -> Result<String, Error> {
        let id = self.check()?;
        self.client.publish(&[self], None).await.map(|()| id)
    }

    /// Sends the job, and waits through any retries for its result. Dropping the future ends the
    /// wait, not the job.
    pub async fn wait<T: DeserializeOwned>(self) -> Result<T, Error> {
        let (id, client, job) = (self.check()?, self.client, self.job);
        let answers = client.broker().answer_queue().await?;
        client.publish(&[self], Some(answers.name())).await?;
        let answer = answers.receive().await.map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("{cause}; the job was sent, so ask for the result of {job} {id:?} later"),
            )
        })?;
        match answer.kind {
            AnswerKind::Done => read_result(&answer.body),
            AnswerKind::Cancelled => Err(Error::new(ErrorKind::Cancelled, "the job was cancelled")),
            AnswerKind::Dead => {
                let said: serde_json::Value = read_result(&answer.body)?;
                let error = said["error"].as_str().unwrap_or_default();
                Err(Error::new(
                    ErrorKind::Dead,
                    format!("the job went to the dead letters: {error}"),
                ))
            }
        }
    }
}
