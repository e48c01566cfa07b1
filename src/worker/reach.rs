//! Calls to Redis that a delivery cannot go on without.

use tokio::time::sleep;
use tracing::warn;

use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::Delivery;
use crate::store::StoreError;

/// Repeats `call` until it succeeds, and meanwhile keeps the delivery out of the way of others.
/// `None` if the delivery is gone or the replica drains first; it must not be acked then.
pub(super) async fn reach<T, F>(
    shared: &Shared,
    delivery: &Delivery,
    set_aside: &(dyn Fn() + Sync),
    call: impl Fn() -> F,
) -> Option<T>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let mut backoff = Backoff::reconnecting();
    loop {
        let error = match Box::pin(call()).await {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        set_aside();
        // An outage is in the log already.
        if shared.store.as_ref().is_some_and(|it| it.is_up()) && backoff.is_worth_a_warning() {
            warn!("the job is held: {error}");
        }
        shared.draining.run_until_cancelled(sleep(backoff.next())).await?;
        if !delivery.is_current() {
            return None;
        }
    }
}
