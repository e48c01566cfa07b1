//! What a job asks of Redis: its locks and its limit, and the records that say whether it is done.

use std::time::Duration;

use crate::config::{JobConfig, Locking};
use crate::decode::DecodedJob;
use crate::job::{Origin, digest};
use crate::store::{
    CopyRecord, LockRequest, Records, TaskLabels, double_record_name, job_label, record_name,
};
use crate::worker::job::Job;
use crate::worker::receipts;

/// How long the result is kept for a producer that awaits it, if the job's config remembers nothing.
const AWAITED_REMEMBER: Duration = Duration::from_secs(3600);
/// A crash can have a `then` job or a scheduled job published twice. A record that lasts this long
/// keeps the job from running twice, whatever its config says.
const THEN_REMEMBER: Duration = Duration::from_secs(3600);
const SCHEDULED_REMEMBER: Duration = Duration::from_secs(24 * 3600);

/// `name` is the job's name in its config.
pub(super) fn lock_request(job: &Job, name: &str, decoded: DecodedJob) -> LockRequest {
    let settings = &job.config.jobs[name];
    LockRequest {
        label: job_label(name, &decoded.id),
        task_labels: decoded.task_id.as_ref().map(|id| Box::new(TaskLabels::new(name, id))),
        lease: settings.lease(),
        // An optimistic job whose keys keep changing falls back to locking them. A deferred job may have got that
        // far already, so it locks at once.
        optimistic: settings.locking == Locking::Optimistic
            && job.message().own_headers.deferrals == 0,
        with_state: true,
        // A job that commits in a database runs even while Redis has lost data.
        ignores_loss: settings.database.is_some(),
        receipt: job.receipt.as_ref().map(|receipt| receipt.name().clone()),
        debounce_key: job.debounced.as_ref().map(|debounced| debounced.key.clone()),
        records: records(job, name, settings, &decoded),
        keys: decoded.keys,
        limit: decoded.limit,
    }
}

/// The commit writes a record under each of `names`. With `find_duplicates`, the job is a duplicate if the first of
/// them exists, or one of `former`, which are from the names in its `formerly`.
fn records(job: &Job, name: &str, settings: &JobConfig, decoded: &DecodedJob) -> Records {
    let (message, queue, id) = (job.message(), &settings.queue, &decoded.id);
    let has_redis = job.store().is_some();
    let mut remember = settings.remember();
    let mut then_record = None;
    match message.own_headers.origin.as_deref().filter(|_| has_redis) {
        Some(Origin::Schedule) => remember = remember.max(SCHEDULED_REMEMBER),
        Some(Origin::Then { fan_in }) => {
            then_record = Some(CopyRecord {
                name: digest(&[fan_in.as_bytes()]),
                life: THEN_REMEMBER,
                // A record of any age makes the job a duplicate.
                since: 0,
                // Format 1, the earlier layout of Redis, had only the record under the job's id for this purpose.
                format_1_name: Some(record_name(queue, name, id, None)),
            });
        }
        _ => {}
    }
    // A producer that awaits the result reads it from the record under the job's id.
    // A `then` job always gets that record too, as if it were awaited, so that its result can be read by its id.
    let keeps_result = message.own_headers.is_result_awaited && has_redis || then_record.is_some();
    let is_remembered = !remember.is_zero() && !decoded.has_generated_id;

    let (mut names, mut former) = (Vec::new(), Vec::new());
    // With no `id` in the config, a duplicate must have the same body too, but the result is found by the id alone.
    // A double name serves both. `None` leaves the body out of a name.
    if is_remembered && settings.id.is_none() {
        names.push(double_record_name(queue, name, id, &message.body));
    } else if is_remembered || keeps_result {
        names.push(record_name(queue, name, id, None));
    }
    for earlier in decoded.former_identities.iter().filter(|_| is_remembered) {
        // The record under a former name is written too, for replicas that still have the earlier config.
        names.push(earlier.record_to_write.clone());
        former.push(earlier.record_to_look_up.clone());
    }
    Records {
        names,
        remember: if is_remembered { remember } else { AWAITED_REMEMBER },
        find_duplicates: is_remembered,
        former,
        copy_record: then_record.or_else(|| receipts::copy_record(job, settings, id)),
    }
}
