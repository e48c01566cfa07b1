//! Sending jobs, and getting their results.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Client;
use crate::broker::{NewJob, Outcome};
use crate::error::{Error, ErrorKind};
use crate::job::{Fields, MAX_DELAY, MAX_MESSAGE_ID, random_id};
use crate::store::record_name;
use crate::worker::decode;

/// A broker under a resource alarm would keep us waiting for good.
pub(super) const PUBLISH_PATIENCE: Duration = Duration::from_secs(45);

/// A job that is ready to send; see [`Client::job`].
#[must_use]
pub struct Submission<'a> {
    client: &'a Client,
    job: &'a str,
    payload: String,
    message_id: String,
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
        let record = record_name(&self.job_config(job)?.queue, job, id, None);
        let outputs = self.store().await?.read_record(&record).await?;
        outputs.map(|outputs| read_result(outputs.result().get().as_bytes())).transpose()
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
        Ok(timeout(PUBLISH_PATIENCE, publishing)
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

    /// Makes the job part of the trace that this W3C `traceparent` names.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self { traceparent: Some(traceparent.into()), ..self }
    }

    pub(crate) fn as_new_job<'a>(&'a self, reply_to: Option<&'a str>) -> NewJob<'a> {
        NewJob {
            job: self.job,
            id: &self.message_id,
            payload: &self.payload,
            reply_to,
            traceparent: self.traceparent.as_deref(),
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
        let message = self.as_new_job(None).as_received(&self.client.job_config(self.job)?.queue);
        let decoded = decode(self.client.config(), self.job, &message, &Fields::new(&message));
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
        match answer.outcome {
            Outcome::Done => read_result(&answer.body),
            Outcome::Cancelled => Err(Error::new(ErrorKind::Cancelled, "the job was cancelled")),
            Outcome::Dead => {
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
