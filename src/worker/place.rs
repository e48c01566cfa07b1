//! What becomes of a job's place when it ends with no commit.

use tracing::warn;

use super::reach::reach_for_jobs;
use super::shared::Shared;
use crate::broker::Delivery;

/// Frees the place of a job that has ended, or `halts` its keys. Returns false if the delivery is not
/// to be acked, as Redis could not be told: the job then ends once more.
pub(super) async fn end_place(
    shared: &Shared,
    queue: &str,
    delivery: &Delivery,
    halts: bool,
    set_aside: &(dyn Fn() + Sync),
) -> bool {
    let (Some(store), Some(place)) = (&shared.store, delivery.message().own_headers.place) else {
        return true;
    };
    let places = store.places(queue);
    let end = || async { if halts { places.halt(place).await } else { places.free(place).await } };
    let needs_state = shared.config().needs_state(queue);
    let had_place = reach_for_jobs(shared, delivery, needs_state, set_aside, end).await;
    if halts && had_place == Some(true) {
        warn!("later jobs on its keys wait until it is replayed or purged");
    }
    had_place.is_some()
}
