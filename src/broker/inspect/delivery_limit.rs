//! How often a job can be delivered, or a dead letter read, before the broker drops it.
//!
//! A quorum queue counts each reading as a delivery. We declare the dead letters with a limit that
//! no reading reaches, but a policy's lower one wins. Where the policies cannot be read, a *probe* measures
//! their limit on a temporary queue with a like name. A limit of 0 stands for one that is not known, and the
//! letters are then replaced with copies as they are read.

use super::policies::Policies;
use super::probe::{self, PROBED_DELIVERIES};
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::broker::queues::declaration::Declaration;
use crate::broker::queues::work_queue::WorkQueue;

/// The delivery limit of a quorum queue that has none of its own, from RabbitMQ 4.0.
const DEFAULT_LIMIT: u64 = 20;
/// Up to this many letters are simply copied, which is quick and is safe under any policy. A probe
/// is less safe: it misses a pattern that matches nothing but the queue's exact name.
const MAX_LETTERS_WITHOUT_PROBE: u32 = 1000;

/// After how many deliveries a job is replaced with a copy, whose count starts afresh.
///
/// That is half of the queue's limit, as a replica can die before it has made the copy. A limit above `DEFAULT_LIMIT`
/// counts as that, so the result is at most ten. It is at least two, since the crash-loop guard marks a job only when
/// it runs on a redelivery.
pub(crate) fn deliveries_before_copy(declaration: &Declaration) -> u32 {
    let limit = declaration.arguments.get("x-delivery-limit").and_then(|limit| limit.as_u64());
    (limit.unwrap_or(DEFAULT_LIMIT).min(DEFAULT_LIMIT) as u32 / 2).max(2)
}

/// Returns a lower bound on the delivery limit of a queue's dead letters. `policies` are the
/// vhost's, where they can be read, and `letters` is how many letters there are.
pub(crate) async fn dead_letter_delivery_limit(
    connection: &Connection,
    queue: &WorkQueue,
    policies: Option<&Policies>,
    letters: u32,
) -> Result<u64, BrokerError> {
    let declaration = queue.dead_declaration(connection).await?;
    if declaration.kind() == Some("classic") {
        return Ok(u64::MAX);
    }
    let declared = match declaration.arguments.get("x-delivery-limit") {
        Some(limit) => limit.as_u64().unwrap_or(0),
        // Not all of the queue's arguments could be found out, so it may have any limit.
        None if declaration.is_partial => 0,
        None => DEFAULT_LIMIT,
    };
    let by_policy = match policies {
        Some(policies) => {
            policies.lowest(&queue.dead_queue_name, "delivery-limit").unwrap_or(u64::MAX)
        }
        None if letters <= MAX_LETTERS_WITHOUT_PROBE => 0,
        None => {
            let name = probe::side_queue_probe_name(&queue.name, "dead");
            let probed = probe::delivery_limit(connection, &name).await;
            // A probe that meets no limit shows only that `PROBED_DELIVERIES` are allowed.
            probed.map_or(0, |limit| limit.unwrap_or(PROBED_DELIVERIES).into())
        }
    };
    Ok(declared.min(by_policy))
}
