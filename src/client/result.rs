//! Looks up the result of a job that is done, in Redis or else in the job's database.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::Client;
use crate::database::JobRows;
use crate::error::Error;
use crate::handler::parse_committed_outputs;
use crate::store::record_name;

/// What is known of a job that is done.
pub(super) struct DoneJob {
    /// When the job finished, or `None` if only its database remembers it.
    pub at: Option<SystemTime>,
    pub result: Box<RawValue>,
}

impl Client {
    /// Returns the result of the job that was last done with this id, while it is remembered.
    pub async fn result<T: DeserializeOwned>(
        &self,
        job: &str,
        id: &str,
    ) -> Result<Option<T>, Error> {
        let done = self.find_done_job(job, id).await?;
        done.map(|done| read_result(done.result.get().as_bytes())).transpose()
    }

    pub(super) async fn find_done_job(
        &self,
        job: &str,
        id: &str,
    ) -> Result<Option<DoneJob>, Error> {
        let settings = self.job_config(job)?;
        let names = self.config().stored_names_of(job).into_iter();
        // The id alone finds a record with a double name too. Of several bodies with one id, it finds the last done.
        let body = None;
        let records: Vec<_> = names.map(|(queue, job)| record_name(queue, job, id, body)).collect();
        for record in &records {
            if let Some(record) = self.store().await?.read_dated_record(record).await? {
                // The record has no finish time, so estimate one as its expiry less `remember`.
                // That setting may have changed since, so keep the estimate within the span of the
                // run. The record's token is the time of the job's grant, in Unix microseconds.
                let started = Duration::from_micros(record.token);
                let done = record.expires.saturating_sub(settings.remember());
                let at = SystemTime::UNIX_EPOCH + done.clamp(started, started + *settings.timeout);
                let result = record.outputs.result().to_owned();
                return Ok(Some(DoneJob { at: Some(at), result }));
            }
        }
        // Redis may have lost the record, or the replica may have died before it wrote one.
        let Some((name, database)) = self.database_of(settings) else { return Ok(None) };
        let found = database.find_commit(&JobRows::new(&self.config().namespace, &records)).await;
        let Some(commit) = found.map_err(|error| Error::of_database(name, &error))? else {
            return Ok(None);
        };
        let outputs = parse_committed_outputs(commit.outputs.as_deref().unwrap_or("{}"))
            .map_err(Error::other)?;
        let result = outputs.done.result.as_deref().unwrap_or(RawValue::NULL).to_owned();
        Ok(Some(DoneJob { at: None, result }))
    }
}

pub(super) fn read_result<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|cause| {
        Error::invalid(format!("the result is not of the type asked for: {cause}"))
    })
}
