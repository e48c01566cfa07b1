//! The ids of a job's follow-ups and publications. They are derived from the job's own, so a message
//! that is sent twice has the same id each time, and its receiver can drop the second.

use super::job::Job;
use crate::job::{Identity, digest, name_messages};
use crate::store::Outputs;

/// Gives each message that has no id the one that it had when the job was first done.
pub(super) fn give_ids(job: &Job, outputs: &mut Outputs) {
    let (Some(name), Some(settings), Some(id)) = (job.name(), job.settings(), &job.id) else {
        return;
    };
    // The lineages of the follow-ups are derived from the one that has committed.
    if let Some(receipt) = job.receipt.as_ref().filter(|_| outputs.has_messages()) {
        outputs.lineage.get_or_insert_with(|| receipt.name().lineage().to_owned());
    }
    let has_all_ids = outputs.enqueue.iter().all(|follow_up| follow_up.id.is_some())
        && outputs.publish.iter().all(|publication| publication.id.is_some());
    if has_all_ids && outputs.then.is_none() {
        return;
    }
    // The ids begin from the job's idempotency key, which is made of its queue, its name, its id and, if it has no
    // `id` template, its body. Outputs from the record of a former name of the job take the key that it had then.
    let former_key = outputs.former.and_then(|index| job.former_idempotency_keys.get(index));
    let parent_key = former_key.cloned().unwrap_or_else(|| {
        let body = settings.id.is_none().then_some(job.message().body.as_slice());
        Identity { queue: &settings.queue, job: name, id, body }.idempotency_key()
    });
    name_messages(&parent_key, &mut outputs.enqueue, &mut outputs.publish);

    let Some(then) = &mut outputs.then else { return };
    // `then.name` names the fan-in, and is drawn at random when a reply is parsed. A database stores the outputs
    // without it, so each reading of one commit would draw another. There it comes from the lineage instead.
    if let Some(lineage) = outputs.lineage.as_ref().filter(|_| job.database().is_some()) {
        then.name = digest(&[lineage.as_bytes()]);
    }
    // A parent that commits twice, in a database under two lineages, has two fan-ins. Each needs its own `then` job.
    let fan_in = digest(&[then.name.as_bytes()]);
    then.job.id.get_or_insert_with(|| format!("{parent_key}-then-{}", &fan_in[..8]));
}
