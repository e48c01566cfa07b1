//! Publishes jobs, and optionally waits for their results.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::Client;
use super::result::read_result;
use crate::broker::{AnswerKind, NewJob, check_headers};
use crate::decode::decode;
use crate::error::{Error, ErrorKind};
use crate::job::{MAX_DELAY, MAX_MESSAGE_ID_LENGTH, random_id};

/// Publishing needs a timeout, because a broker under a resource alarm would block it forever.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(45);

/// A job that is ready to send; see [`Client::job`].
#[must_use]
pub struct Submission<'a> {
    client: &'a Client,
    job: &'a str,
    payload: String,
    message_id: String,
    headers: Map<String, Value>,
    delay: Duration,
    traceparent: Option<String>,
    reply_to: Option<String>,
}

impl Client {
    /// Prepares a job for sending. `name` is the job's name in the config.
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
            headers: Map::new(),
            delay: Duration::ZERO,
            traceparent: None,
            reply_to: None,
        })
    }

    /// Publishes submissions in order, with their confirms pipelined. They must have passed
    /// [`Submission::checked_id`], and must all have the same job name and delay.
    pub(crate) async fn publish(&self, submissions: &[Submission<'_>]) -> Result<(), Error> {
        let Some(first) = submissions.first() else { return Ok(()) };
        let jobs: Vec<_> = submissions.iter().map(Submission::as_new_job).collect();
        let publishing =
            self.broker().enqueue(&self.job_config(first.job)?.queue, &jobs, first.delay);
        let unconfirmed = "RabbitMQ has not confirmed the job, and may yet take it; run `rabbitmq-diagnostics alarms`";
        Ok(timeout(PUBLISH_TIMEOUT, publishing)
            .await
            .map_err(|_| Error::new(ErrorKind::Unavailable, unconfirmed))??)
    }
}

impl Submission<'_> {
    /// Sets the message id, which is the job's id unless its config has an `id`. By default it is random.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { message_id: id.into(), ..self }
    }

    /// Makes the job wait in the broker first, for up to 30 days.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Makes the job wait in the broker until `time`, which is at most 30 days away.
    pub fn at(self, time: SystemTime) -> Self {
        self.delay(time.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Adds a header, for templates and the handler.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), Value::String(value.into()));
        self
    }

    /// Makes the job part of the trace that this W3C `traceparent` names.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }

    pub(crate) fn as_new_job(&self) -> NewJob<'_> {
        NewJob {
            headers: Some(&self.headers),
            reply_to: self.reply_to.as_deref(),
            traceparent: self.traceparent.as_deref(),
            ..NewJob::new(self.client.config(), self.job, &self.message_id, &self.payload)
        }
    }

    /// Refuses a payload that cannot be the arguments of the task that the job runs.
    pub(crate) fn check_task(&self) -> Result<(), Error> {
        let refused =
            |why| Error::invalid(format!("this payload cannot start {}: {why}", self.job));
        self.as_new_job().task_message().map(drop).map_err(refused)
    }

    /// Returns the job's id, or an error if a daemon would make a dead letter of the job at once.
    pub(crate) fn checked_id(&self) -> Result<String, Error> {
        let id = &self.message_id;
        if !(1..=MAX_MESSAGE_ID_LENGTH).contains(&id.len()) || id.contains('\0') {
            return Err(Error::invalid(format!(
                "an id must be 1 to {MAX_MESSAGE_ID_LENGTH} bytes long, with no NUL"
            )));
        }
        if self.delay > MAX_DELAY {
            return Err(Error::invalid("a delay can be at most 30 days"));
        }
        check_headers(&self.headers).map_err(Error::invalid)?;
        self.check_task()?;
        let message = self.as_new_job().as_received(&self.client.job_config(self.job)?.queue);
        let decoded = decode(self.client.config(), self.job, &message);
        decoded.map(|decoded| decoded.id.to_string()).map_err(|death| Error::invalid(death.error))
    }

    /// Sends the job, and returns its id once the broker has confirmed it.
    pub async fn enqueue(self) -> Result<String, Error> {
        let id = self.checked_id()?;
        self.client.publish(&[self]).await.map(|()| id)
    }

    /// Sends the job, and waits through any retries for its result. Dropping the future ends the
    /// wait, not the job.
    pub async fn wait<T: DeserializeOwned>(self) -> Result<T, Error> {
        let id = self.checked_id()?;
        let Self { client, job, .. } = self;
        let answers = client.broker().answer_queue().await?;
        client.publish(&[Self { reply_to: Some(answers.name().to_owned()), ..self }]).await?;
        let answer = answers.receive().await.map_err(|cause| {
            let advice = format!("the job was sent, so ask for the result of {job} {id:?} later");
            Error::new(ErrorKind::Unavailable, format!("{cause}; {advice}"))
        })?;
        match answer.kind {
            AnswerKind::Done => read_result(&answer.body),
            AnswerKind::Cancelled => Err(Error::new(ErrorKind::Cancelled, "the job was cancelled")),
            AnswerKind::Dead => {
                let details: serde_json::Value = read_result(&answer.body)?;
                let error = details["error"].as_str().unwrap_or_default();
                let message = format!("the job went to the dead letters: {error}");
                Err(Error::new(ErrorKind::Dead, message))
            }
        }
    }
}
