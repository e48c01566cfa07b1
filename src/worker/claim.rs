//! What a job asks of Redis: its locks and its limit, and the records that say whether it is done.

use std::time::Duration;

use crate::config::{JobConfig, Locking};
use crate::decode::Decoded;
use crate::job::{Message, Origin, digest};
use crate::store::{
    CopyRecord, LockRequest, Records, job_label, record_name, record_name_with_result,
};

/// How long the result of an awaited job is kept, if its config remembers nothing.
const AWAITED_REMEMBER: Duration = Duration::from_secs(3600);
/// A crash can have the job of a fan-in or a schedule published twice. A record that lasts this long
/// keeps it from running twice, whatever its config says.
const THEN_REMEMBER: Duration = Duration::from_secs(3600);
const SCHEDULED_REMEMBER: Duration = Duration::from_secs(24 * 3600);

pub(super) fn claim(
    name: &str,
    settings: &JobConfig,
    message: &Message,
    decoded: Decoded,
    has_redis: bool,
) -> LockRequest {
    let origin = message.own_headers.origin.as_deref().filter(|_| has_redis);
    let is_scheduled = origin == Some(&Origin::Schedule);
    let remember =
        settings.remember().max(if is_scheduled { SCHEDULED_REMEMBER } else { Duration::ZERO });
    let of_copy = match origin {
        Some(Origin::Then { fan_in }) => Some(CopyRecord {
            name: digest(&[fan_in.as_bytes()]),
            life: THEN_REMEMBER,
            since: 0,
            format_1_name: Some(record_name(&settings.queue, name, &decoded.id, None)),
        }),
        _ => None,
    };
    let keeps_result = message.own_headers.awaited && has_redis || of_copy.is_some();
    let Decoded { id, anonymous, keys, limit, former, .. } = decoded;
    let remembered = !remember.is_zero() && !anonymous;
    let mut names = Vec::new();
    if remembered && settings.id.is_none() {
        names.push(record_name_with_result(&settings.queue, name, &id, &message.body));
    } else if remembered || keeps_result {
        names.push(record_name(&settings.queue, name, &id, None));
    }
    // These are written too, for the replicas that still have the earlier config.
    let former = former.into_iter().filter(|_| remembered);
    let (written, former): (Vec<_>, _) = former.map(|it| (it.record, it.sought_record)).unzip();
    names.extend(written);
    let remember = if remembered { remember } else { AWAITED_REMEMBER };
    LockRequest {
        label: job_label(name, &id),
        lease: settings.lease(),
        keys,
        // One that was deferred may have fallen back to a lease already, and must not start over.
        optimistic: settings.locking == Locking::Optimistic && message.own_headers.deferrals == 0,
        with_state: true,
        ignores_loss: settings.database.is_some(),
        receipt: None,
        limit,
        debounce_key: None,
        records: Records { names, remember, find_duplicates: remembered, former, of_copy },
    }
}
