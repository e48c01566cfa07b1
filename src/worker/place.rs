//! What becomes of a job's place when it ends with no commit.

use tokio::time::sleep;
use tracing::warn;

use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::Delivery;

/// Frees the place of a job that has ended, or `halts` its keys. Returns false if the delivery is not
/// to be acked, as Redis could not be told: the job then ends once more.
pub(super) async fn end_place(
    shared: &Shared,
    queue: &str,
    delivery: &Delivery,
    halts: bool,
) -> bool {
    let (Some(store), Some(place)) = (&shared.store, delivery.message().trail.place) else {
        return true;
    };
    let (places, mut backoff) = (store.places(queue), Backoff::reconnecting());
    loop {
        let ending =
            async { if halts { places.halt(place).await } else { places.free(place).await } };
        let ended = Box::pin(ending).await;
        match ended {
            Ok(true) if halts => {
                warn!("later jobs on its keys wait until it is replayed or purged")
            }
            Ok(_) => {}
            Err(_) if !delivery.is_current() || shared.draining.is_cancelled() => return false,
            Err(_) => {
                sleep(backoff.next()).await;
                continue;
            }
        }
        return true;
    }
}
