//! Live tuning: applying a changed config file to a running daemon.

use std::path::Path;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::{error, info, warn};

use crate::config::Config;
use crate::telemetry::logs;
use crate::worker::Worker;

/// The file is read, not watched: Kubernetes replaces it by swapping a link above it.
const POLL: Duration = Duration::from_millis(500);

/// Reloads when the file changes, and when `asked`.
pub(super) async fn follow(worker: &Worker, asked: &Notify) {
    let Some(path) = worker.config().path.clone() else { return };
    let mut loaded = tokio::fs::read(&path).await.ok();
    let mut seen = loaded.clone();
    loop {
        let is_asked = timeout(POLL, asked.notified()).await.is_ok();
        let text = tokio::fs::read(&path).await.ok();
        // Half a file can be valid, so it must first hold still.
        let is_still = std::mem::replace(&mut seen, text) == seen;
        if is_asked || (is_still && seen != loaded) {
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
