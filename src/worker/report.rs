//! Telling the fleet about this replica, and hearing the operator's orders.

use std::sync::Arc;
use std::time::Duration;

use prometheus::Histogram;
use prometheus::core::Metric;
use tokio::time::sleep;

use super::Worker;
use crate::store::{JobReport, Report, Store};

const PERIOD: Duration = Duration::from_millis(500);
const MAX_RUNNING_LISTED: usize = 200;

impl Worker {
    pub(super) async fn report(self: Arc<Self>) {
        let Some(store) = &self.store else { return };
        let _ = store.check().await;
        loop {
            let report = serde_json::to_string(&self.describe()).unwrap_or_default();
            let known = self.orders.borrow().as_ref().map(|orders| orders.version.clone());
            if let Ok(Some(orders)) = store.heartbeat(&report, &known.unwrap_or_default()).await {
                self.orders.send_replace(Some(orders));
            }
            sleep(PERIOD).await;
        }
    }

    pub fn describe(&self) -> Report {
        let jobs = self.lanes.iter().map(|(name, lane)| {
            let metrics = &lane.metrics;
            let report = JobReport {
                running: metrics.running.get().unsigned_abs(),
                waiting: metrics.waiting.get().unsigned_abs(),
                outcomes: metrics
                    .outcomes
                    .totals()
                    .map(|(outcome, total)| (outcome.to_owned(), total))
                    .collect(),
                runs: metrics.duration.get_sample_count(),
                run_seconds: metrics.duration.get_sample_sum(),
                run_buckets: buckets(&metrics.duration),
            };
            (name.clone(), report)
        });
        let queues = self.metrics.queues.iter();
        let troubles = self.troubles();
        Report {
            id: self.store.as_ref().map_or("", Store::session_id).to_owned(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_ms: self.started.elapsed().as_millis() as u64,
            ready: troubles.is_empty(),
            troubles,
            draining: self.draining.is_cancelled(),
            slots: self.config().pool.concurrency,
            paused: queues.map(|(name, queue)| (name.clone(), queue.paused.get() == 1)).collect(),
            jobs: jobs.collect(),
            running: self.roster.oldest(MAX_RUNNING_LISTED),
        }
    }
}

fn buckets(histogram: &Histogram) -> Vec<(f64, u64)> {
    let metric = histogram.metric();
    let buckets = metric.get_histogram().get_bucket().iter();
    buckets.map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect()
}
