//! Applies a changed config file to a running daemon.

use std::path::Path;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::{error, info, warn};

use crate::config::Config;
use crate::telemetry::logs;
use crate::worker::Worker;

/// The file is polled and not watched for events, as Kubernetes replaces it by swapping a link above it.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Reloads the config when its file changes, and when `requested` is notified, as on SIGHUP.
pub(super) async fn watch(worker: &Worker, requested: &Notify) {
    let Some(path) = worker.config().path.clone() else { return };
    let mut loaded = tokio::fs::read(&path).await.ok();
    let mut seen = loaded.clone();
    loop {
        let is_requested = timeout(POLL_INTERVAL, requested.notified()).await.is_ok();
        let text = tokio::fs::read(&path).await.ok();
        // A half-written file can be valid, so a change counts only once two reads in a row agree.
        let is_stable = text == seen;
        seen = text;
        if is_requested || (is_stable && seen != loaded) {
            loaded.clone_from(&seen);
            reload(worker, &path);
        }
    }
}

fn reload(worker: &Worker, path: &Path) {
    let new = match Config::load(path) {
        Ok(new) => new,
        Err(error) => {
            error!("the config is invalid, so the old one stays: {error}");
            return worker.metrics().reloads_invalid.inc();
        }
    };
    let reloaded = worker.config().reloaded(&new);
    if !reloaded.need_restart.is_empty() {
        warn!(keys = reloaded.need_restart.join(", "), "these changes need a restart");
    }
    info!(keys = reloaded.applied.join(", "), "reloaded the config");
    logs::set_level(reloaded.config.log.level);
    worker.reconfigure(reloaded.config);
    worker.metrics().reloads_applied.inc();
}
