//! The worker's side of the handlers' monitors. This file takes in their events, and `endings` tells them of the jobs
//! whose end the daemon has decided.

pub(super) mod endings;

use std::sync::Arc;

use tokio::sync::mpsc::{self, UnboundedReceiver};
use tracing::{error, warn};

use super::event::{Events, ReplicaEvent};
use super::shared::Shared;
use crate::backoff::{Backoff, EarlierTries, retry};
use crate::handler::{MonitorEvent, TaskCancel};
use crate::store::{
    ANY_JOB, ControlAnswer, ControlChange, MAX_CANCELS, REVOKED, Store, StoreError, job_label,
};

/// So many cancels are stored with one call to Redis.
const CANCELS_PER_CALL: usize = 1000;

pub(super) async fn keep_listening(
    shared: Arc<Shared>,
    mut monitors: UnboundedReceiver<MonitorEvent>,
    events: Events,
) {
    let (to_store, unstored) = mpsc::channel(MAX_CANCELS);
    let listening = async {
        while let Some(event) = monitors.recv().await {
            if let MonitorEvent::Cancel(cancel) = event {
                for label in cancel_in_this_replica(&shared, cancel) {
                    // A cancel that cannot be stored still holds in this replica.
                    let _ = to_store.try_send(label);
                }
            }
            if monitors.is_empty() {
                events.send(ReplicaEvent::MonitorsChanged);
            }
        }
    };
    tokio::join!(listening, keep_storing(&shared, unstored));
}

/// Returns the labels of the cancels that are new. Every replica's monitor may ask for the same ones.
fn cancel_in_this_replica(shared: &Shared, cancel: TaskCancel) -> Vec<String> {
    // A task that is to be stopped is revoked too, which tells its cancel from an operator's.
    let jobs: &[_] = if cancel.stop_running { &[REVOKED, ANY_JOB] } else { &[REVOKED] };
    let (max_length, mut cancels) = (shared.config().bounds.key_length.0, shared.cancels.lock());
    let ids = cancel.task_ids.iter().filter(|id| id.len() <= max_length);
    let labels = ids.flat_map(|id| jobs.iter().map(|job| job_label(job, id)));
    let new: Vec<_> = labels.filter(|label| !cancels.contains(label)).collect();
    new.iter().for_each(|label| cancels.add_local(label));
    new
}

/// Stores the monitors' cancels in Redis, so that they hold for the other replicas and for later ones.
async fn keep_storing(shared: &Shared, mut unstored: mpsc::Receiver<String>) {
    let Some(store) = &shared.store else { return };
    let mut labels = Vec::new();
    while unstored.recv_many(&mut labels, CANCELS_PER_CALL).await > 0 {
        if let Ok(ControlAnswer::TooManyCancels) = store_cancels(shared, store, &labels).await {
            error!(
                "{MAX_CANCELS} cancels stand already, which is the most; further tasks are revoked only in the \
                 replicas that run now"
            );
        }
        labels.clear();
    }
}

async fn store_cancels(
    shared: &Shared,
    store: &Store,
    labels: &[String],
) -> Result<ControlAnswer, StoreError> {
    let try_once = |EarlierTries { is_worth_a_warning, .. }: EarlierTries<StoreError>| async move {
        store.change_controls(ControlChange::Cancel { labels }).await.inspect_err(|error| {
            if is_worth_a_warning {
                warn!("revoked tasks are not stored yet, and hold only in this replica: {error}");
            }
        })
    };
    retry(Backoff::reconnecting(), &shared.draining, || !shared.draining.is_cancelled(), try_once)
        .await
}
