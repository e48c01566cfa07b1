//! The signal that stops a running call. A call is first asked to stop, as with SIGTERM. If it
//! still runs at the *force time*, it is ended by force, as with SIGKILL.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// The time from asking a handler to stop to killing it.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(2);

/// A call's stop signal. `Some(time)` asks the call to stop now, and gives the force time. The
/// sender can move that time earlier.
pub(crate) type StopSignal = watch::Receiver<Option<Instant>>;

/// Waits until the call is asked to stop, and returns the force time.
pub(super) async fn requested(stop: &mut StopSignal) -> Instant {
    match stop.wait_for(Option::is_some).await.ok().and_then(|time| *time) {
        Some(time) => time,
        None => pending().await,
    }
}

/// Waits until the force time is set or changed, and returns the new time.
pub(super) async fn next_force_time(stop: &mut StopSignal) -> Instant {
    if stop.changed().await.is_err() {
        return pending().await;
    }
    requested(stop).await
}

/// Waits until the force time has come.
pub(crate) async fn force_is_due(stop: &mut StopSignal) {
    let mut time = requested(stop).await;
    loop {
        tokio::select! {
            () = sleep_until(time) => return,
            earlier = next_force_time(stop) => time = earlier,
        }
    }
}
