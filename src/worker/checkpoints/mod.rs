//! Checkpoints, from which a long job goes on in a later run. They meet a job's path at these steps:
//!
//! | Step | What happens |
//! |---|---|
//! | Before the call | `load` puts the last saved checkpoint into the job document. |
//! | During the call, and at its end | The dispatcher has each new one `validate`d, and saves it under the job's lease. |
//! | Commit | Redis removes it. |
//! | Release, and settle | It is *discarded* if the job has ended in another way: removed, or kept only for a replay. |
//!
//! A job whose type has never saved a checkpoint skips all of this.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::job::Job;
use super::outcome::Outcome;
use super::redis_calls::{GaveUp, retry_redis};
use super::shared::Shared;
use crate::config::{CommitMode, JobConfig, Locking, Size};
use crate::handler::HandlerResult;
use crate::job::{JobDocument, Reply};
use crate::store::{CheckpointDiscard, CheckpointName, StoreError};

/// Each of a replica's running jobs may have one of this size sent to Redis four times a second.
const MAX_CHECKPOINT: Size = Size(64 << 10);

/// What `load` needs to know of a job that may have a checkpoint.
pub(super) struct CheckpointLookup {
    pub name: Arc<CheckpointName>,
    pub is_replayed: bool,
}

/// Says whether a checkpoint can be saved. If not, the error is the reply that stands in for the handler's: a job that
/// went on without its checkpoint could start from its beginning for ever.
pub(crate) fn validate(
    checkpoint: &RawValue,
    settings: &JobConfig,
    has_lease: bool,
    has_id: bool,
) -> Result<(), Box<Reply>> {
    let size = checkpoint.get().len();
    if size > MAX_CHECKPOINT.0 {
        let error = format!(
            "the checkpoint has {size} bytes, and the most is {MAX_CHECKPOINT}; save only where the job stands"
        );
        return Err(Reply::TooLarge { error }.into());
    }
    let cause = if settings.batch.is_some() {
        "the job has `batch`, and a later call may have other jobs"
    } else if settings.commit == CommitMode::Grouped {
        "the job has commit = \"grouped\", and may see state that is never committed"
    } else if settings.locking == Locking::Optimistic {
        "the job is optimistic, and must start afresh when its keys have changed"
    } else if !has_lease && settings.id.is_some() {
        "the job holds no lease; give it a key, or a `remember` above 0s"
    } else if !has_lease {
        "the job has no `id` in the config; set one, such as id = \"${properties.message_id}\""
    } else if !has_id {
        "the message has no id; set the job's `id` to a key in its payload"
    } else {
        return Ok(());
    };
    Err(Reply::Retry { error: format!("the checkpoint cannot be saved, as {cause}"), after: None }
        .into())
}

pub(super) fn name_of(job: &Job) -> Option<Arc<CheckpointName>> {
    let stored_names = job.config.stored_names_of(job.name()?);
    Some(CheckpointName::new(&stored_names, job.id.as_deref()?, job.message()))
}

/// The name of the job's checkpoint, if it may have one. The answer is sure once the job has its grant, as Redis's reply
/// or notice with the grant also lists the job types that have saved any.
pub(super) fn name_if_type_has_checkpoints(job: &Job) -> Option<Arc<CheckpointName>> {
    let (store, settings) = (job.store()?, job.settings()?);
    let is_used = store.has_checkpoints_of(job.name()?)
        || settings.formerly.iter().any(|former| store.has_checkpoints_of(&former.job));
    // A job that has ended before it was given its lock request may have run before.
    let may_hold_lease = || job.request.needs_redis() || settings.needs_redis();
    job.checkpoint_name.clone().or_else(|| (is_used && may_hold_lease()).then(|| name_of(job))?)
}

/// Gives a job that has its locks the checkpoint of an earlier run. The error is the result of a call that cannot start.
pub(super) async fn load(
    shared: &Shared,
    lookup: &CheckpointLookup,
    document: &mut JobDocument,
) -> Result<(), HandlerResult> {
    let Some(store) = &shared.store else { return Ok(()) };
    match store.read_checkpoint(&lookup.name, lookup.is_replayed).await {
        Ok(None) => Ok(()),
        Ok(Some(saved)) => {
            let checkpoint: Arc<RawValue> = saved.checkpoint.into();
            document.status.resume_from(checkpoint.clone(), saved.progress);
            document.checkpoint = Some(checkpoint);
            Ok(())
        }
        // The job starts again at no attempt.
        Err(StoreError::Unavailable(_)) => Err(HandlerResult::Unavailable),
        Err(error) => Err(HandlerResult::failed(format!("the checkpoint cannot be read: {error}"))),
    }
}

/// Says what becomes of the checkpoint of a job with this outcome, unless that is to stay or is removed by a commit. A
/// job that is sent anew under the same id must not go on from it.
pub(super) fn discard_for(job: &Job, outcome: &Outcome) -> Option<CheckpointDiscard> {
    let keeps_for_replay = match outcome {
        Outcome::Dead { .. } => true,
        Outcome::Cancelled | Outcome::Superseded => false,
        // A job with a database is done even if its commit in Redis is never made.
        Outcome::Done(_) | Outcome::Duplicate(_) if job.database().is_some() => false,
        _ => return None,
    };
    Some(CheckpointDiscard {
        name: name_if_type_has_checkpoints(job)?,
        keeps_for_replay,
        token: job.token,
    })
}

/// Discards the checkpoint of a job that is being settled. Its release may have done so, but a job can also end without
/// a run, or after its lease. If it has had a run, a checkpoint of any later run stays.
pub(super) async fn discard(job: &Job, outcome: &Outcome) -> Result<(), GaveUp> {
    let Some((store, discard)) = job.store().zip(discard_for(job, outcome)) else { return Ok(()) };
    Box::pin(retry_redis(job, || store.discard_checkpoint(&discard))).await
}
