//! Calls to Redis that a delivery cannot go on without.

use tokio::time::sleep;
use tracing::warn;

use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::Delivery;
use crate::store::{Store, StoreError};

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
        // An outage or a loss is in the log already.
        if shared
            .store
            .as_ref()
            .is_some_and(|it| it.is_up() && epoch_unless_lost(shared, it).is_ok())
            && backoff.is_worth_a_warning()
        {
            warn!("the job is held: {error}");
        }
        shared.draining.run_until_cancelled(sleep(backoff.next())).await?;
        if !delivery.is_current() {
            return None;
        }
    }
}

/// As [`reach`], for a call that is wasted on a Redis which has lost data: its answer may be wrong, and
/// what it writes is gone once the data is put back. `call` must be safe to repeat.
pub(super) async fn reach_unless_lost<T, F>(
    shared: &Shared,
    delivery: &Delivery,
    set_aside: &(dyn Fn() + Sync),
    call: impl Fn() -> F,
) -> Option<T>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let checked_call = || async {
        let Some(store) = &shared.store else { return call().await };
        let epoch = epoch_unless_lost(shared, store)?;
        let answer = call().await?;
        // Only a call to the lock table notices an eviction.
        store.flush_receipts().await?;
        if epoch_unless_lost(shared, store)? == epoch {
            Ok(answer)
        } else {
            Err(StoreError::Unavailable("it has restarted or failed over".to_owned()))
        }
    };
    reach(shared, delivery, set_aside, checked_call).await
}

/// For a call on behalf of jobs that wait during a loss only if they need state. The call then waits too.
pub(super) async fn reach_for_jobs<T, F>(
    shared: &Shared,
    delivery: &Delivery,
    needs_state: bool,
    set_aside: &(dyn Fn() + Sync),
    call: impl Fn() -> F,
) -> Option<T>
where
    F: Future<Output = Result<T, StoreError>>,
{
    if needs_state {
        Box::pin(reach_unless_lost(shared, delivery, set_aside, call)).await
    } else {
        Box::pin(reach(shared, delivery, set_aside, call)).await
    }
}

/// Redis's epoch, if Redis is known to have all its data.
pub(super) fn epoch_unless_lost(shared: &Shared, store: &Store) -> Result<u64, StoreError> {
    if let Some(loss) = store.loss() {
        return Err(StoreError::Unavailable(loss));
    }
    let durability = store.durability();
    let durability = durability.borrow();
    if shared.witness.has_checked(&durability) {
        Ok(durability.epoch())
    } else {
        Err(StoreError::Unavailable("it has yet to be compared with the witness".to_owned()))
    }
}
