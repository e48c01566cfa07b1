//! What Redis must say of a job before it is admitted: whether its `debounce` lets it run, and for
//! a `then` job how its children have ended.

use super::debounce::check_last_of_burst;
use super::fate::Fate;
use super::reach::reach_unless_lost;
use super::received::{Prepared, Received, Runnable};
use super::shared::Shared;
use crate::job::{DeathCause, DeathReason, Origin};
use crate::store::{Children, Outputs};

/// For a job that `needs_look_up`.
pub(super) async fn look_up(
    shared: &Shared,
    (received, job): (Received, Runnable),
    set_aside: &(dyn Fn() + Sync),
) -> Prepared {
    let job = async {
        check_last_of_burst(shared, &received, set_aside).await?;
        add_children(shared, &received, Runnable { needs_look_up: false, ..job }, set_aside).await
    };
    let job = job.await;
    (received, job)
}

async fn add_children(
    shared: &Shared,
    received: &Received,
    job: Runnable,
    set_aside: &(dyn Fn() + Sync),
) -> Result<Runnable, Fate> {
    let delivery = &received.delivery;
    let Some(Origin::Then { fan_in }) = delivery.message().own_headers.origin.as_deref() else {
        return Ok(job);
    };
    let children = match &shared.store {
        Some(store) => {
            reach_unless_lost(shared, delivery, set_aside, || store.read_children(fan_in)).await
        }
        None => Some(Children::Unknown),
    };
    match children.ok_or(Fate::Requeued)? {
        Children::Ended(children) => Ok(Runnable { children: Some(children.into()), ..job }),
        Children::Finished => Err(Fate::Duplicate(Outputs::default())),
        Children::Unknown => {
            let error = "Redis no longer knows how the children of this `then` job have ended";
            Err(Fate::Dead(DeathCause::new(DeathReason::Expired, error)))
        }
    }
}
