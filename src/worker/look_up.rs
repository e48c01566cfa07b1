//! What Redis must say of a job before it is admitted: whether its `debounce` lets it run, and for
//! a `then` job how its children have ended.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::Instant;

use super::fate::Fate;
use super::prepare::{Prepared, Received, Runnable};
use super::reach::reach;
use super::shared::Shared;
use crate::job::{Death, Origin, Reason};
use crate::store::{Arrival, Children, Outputs};

/// Must be called in the order in which the deliveries have come.
pub(super) fn note_arrival() -> Arrival {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    Arrival {
        at: Instant::now(),
        serial: SERIAL.fetch_add(1, Ordering::Relaxed),
        is_repeated: false,
    }
}

/// For a job that `needs_look_up`.
pub(super) async fn look_up(
    shared: &Shared,
    (received, job): (Received, Runnable),
    arrival: Arrival,
    set_aside: &(dyn Fn() + Sync),
) -> Prepared {
    let job = async {
        debounce(shared, &received, &job, arrival, set_aside).await?;
        add_children(shared, &received, Runnable { needs_look_up: false, ..job }, set_aside).await
    };
    let job = job.await;
    (received, job)
}

async fn debounce(
    shared: &Shared,
    received: &Received,
    job: &Runnable,
    arrival: Arrival,
    set_aside: &(dyn Fn() + Sync),
) -> Result<(), Fate> {
    let settings = &received.config.jobs[&*shared.types[job.job_type].name].debounce;
    let (Some(store), Some(debounced), Some(settings)) = (&shared.store, &job.debounced, settings)
    else {
        return Ok(());
    };
    let (delivery, trail) = (&received.delivery, &received.delivery.message().trail);
    let is_repeated =
        delivery.is_redelivered() || trail.attempts + trail.unrouted + trail.deferrals > 0;
    let arrival = (!trail.debounced).then_some(Arrival { is_repeated, ..arrival });
    match reach(shared, delivery, set_aside, || store.debounce(debounced, settings, arrival)).await
    {
        None => Err(Fate::Requeued),
        Some(None) => Err(Fate::Superseded),
        Some(Some(wait)) if trail.debounced && (wait.is_zero() || trail.run_now) => Ok(()),
        Some(Some(wait)) => Err(Fate::Debounced(wait)),
    }
}

async fn add_children(
    shared: &Shared,
    received: &Received,
    job: Runnable,
    set_aside: &(dyn Fn() + Sync),
) -> Result<Runnable, Fate> {
    let delivery = &received.delivery;
    let Some(Origin::Then { fan_in }) = delivery.message().trail.origin.as_deref() else {
        return Ok(job);
    };
    let children = match &shared.store {
        Some(store) => reach(shared, delivery, set_aside, || store.read_children(fan_in)).await,
        None => Some(Children::Unknown),
    };
    match children.ok_or(Fate::Requeued)? {
        Children::Ended(children) => Ok(Runnable { children: Some(children.into()), ..job }),
        Children::Finished => Err(Fate::Duplicate(Outputs::default())),
        Children::Unknown => {
            let error = "Redis no longer knows how the children of this `then` job have ended";
            Err(Fate::Dead(Death::new(Reason::Expired, error)))
        }
    }
}
