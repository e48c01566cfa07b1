//! The signal that stops a running job.

use std::future::pending;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// Tells a call to stop: `Some(time)` means "now, and by force at that time". The time can move earlier.
pub(crate) type Stop = watch::Receiver<Option<Instant>>;

/// Resolves once the call is told to stop, with the time at which force is due.
pub(super) async fn asked(stop: &mut Stop) -> Instant {
    match stop.wait_for(Option::is_some).await.ok().and_then(|time| *time) {
        Some(time) => time,
        None => pending().await,
    }
}

/// Resolves when the time moves on from the one last seen.
pub(super) async fn moved(stop: &mut Stop) -> Instant {
    if stop.changed().await.is_err() {
        return pending().await;
    }
    asked(stop).await
}

/// Resolves when force is due.
pub(super) async fn forced(stop: &mut Stop) {
    let mut time = asked(stop).await;
    loop {
        tokio::select! {
            () = sleep_until(time) => return,
            earlier = moved(stop) => time = earlier,
        }
    }
}
