//! The replica's heartbeat. It reports the replica to the fleet, and fetches the operator's controls (pause
//! and cancel) and questions. This file also decides whether the replica is ready.
//!
//! A *question* asks each replica what it holds of one job or of one lock's line, and the dispatcher answers it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use prometheus::Histogram;
use prometheus::core::Metric;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::event::{Events, ReplicaEvent};
use super::order::OrderCleanup;
use super::shared::{Activity, Shared};
use crate::store::{JobReport, Question, ReplicaAnswer, Report, Store};

const PERIOD: Duration = Duration::from_millis(500);
/// How often a replica that has never been ready looks whether it is.
const READINESS_POLL: Duration = Duration::from_millis(20);

pub(super) async fn keep_reporting(shared: Arc<Shared>, started: Instant, events: Events) {
    let Some(store) = &shared.store else { return };
    let _ = store.check().await;
    let (mut controls_version, mut order_cleanup) = (String::new(), OrderCleanup::default());
    loop {
        let report = describe(&shared, started);
        let text = serde_json::to_string(&report).unwrap_or_default();
        let last_score_read = shared.cancels.lock().last_score_read();
        let heartbeat = store.heartbeat(&text, &controls_version, last_score_read).await;
        // `is_listed` is set for good once the fleet has been told that this replica is ready.
        shared.is_listed.fetch_or(report.ready && heartbeat.is_ok(), Ordering::Relaxed);
        // The heartbeat returns the controls only if their version has changed.
        if let Ok(Some((controls, page))) = heartbeat {
            if !page.is_last {
                shared.cancels.lock().add_page(page);
                continue;
            }
            // The questions reach the dispatcher before the controls, so that an answer describes a job as
            // it was before its cancel.
            let questions =
                timeout(PERIOD, store.questions()).await.into_iter().flatten().flatten();
            let answers: Vec<_> = questions.map(|question| ask(&events, question)).collect();
            let has_all_cancels = shared.cancels.lock().add_page(page);
            controls_version =
                if has_all_cancels { controls.version.clone() } else { String::new() };
            events.send(ReplicaEvent::ControlsChanged(controls));
            // Another config may have ordered a queue that ours does not. Once no replica orders it, the clean-up
            // removes its places and puts its sequencer's jobs back into it. A replica that begins to order a queue
            // changes the controls' version, so we notice that even during a deploy.
            order_cleanup.start_tasks(&shared);
            for (question, answer) in answers {
                let Ok(answer) = answer.await else { break };
                let _ = store.answer(&question, &answer).await;
            }
            if !has_all_cancels {
                continue;
            }
        }
        let _ = timeout(PERIOD, first_readiness(&shared, report.ready)).await;
    }
}

fn ask(events: &Events, question: Question) -> (Question, oneshot::Receiver<ReplicaAnswer>) {
    let (asker, answer) = oneshot::channel();
    events.send(ReplicaEvent::Asked(question.subject.clone(), asker));
    (question, answer)
}

/// Resolves if the replica becomes ready for the first time, which is reported at once.
async fn first_readiness(shared: &Shared, was_ready: bool) {
    if was_ready || shared.is_listed.load(Ordering::Relaxed) {
        return std::future::pending().await;
    }
    while !troubles(shared).is_empty() {
        sleep(READINESS_POLL).await;
    }
}

/// Why this replica is not ready. Beyond having no `troubles`, a ready replica must be listed in `status`.
pub(super) fn readiness(shared: &Shared) -> Vec<String> {
    let mut troubles = troubles(shared);
    if troubles.is_empty() && shared.store.is_some() && !shared.is_listed.load(Ordering::Relaxed) {
        troubles.push("it has yet to report to the fleet".to_owned());
    }
    troubles
}

/// What keeps this replica from working. The list is empty if nothing does.
fn troubles(shared: &Shared) -> Vec<String> {
    if shared.draining.is_cancelled() {
        return vec!["draining".to_owned()];
    }
    let down = shared.metrics.queues.iter().filter(|(_, queue)| queue.consumer_up.get() == 0);
    let starting = shared.queues.iter().filter(|name| !shared.have_monitors_started(name));
    let unsettled = shared.queues.iter().zip(&shared.unsettled).filter_map(|(name, jobs)| {
        let (count, cause) = jobs.trouble()?;
        Some(format!("the queue {name:?} has jobs that cannot be settled ({count}): {cause}"))
    });
    let sequencers = shared.queues.iter().zip(&shared.sequencers).filter_map(|(name, status)| {
        Some(format!("the ordered queue {name:?} stands still: {}", status.trouble()?))
    });
    // A database that is only used for its outbox keeps no job from running.
    let config = shared.config();
    let databases = shared.databases.values().filter(|session| config.has_jobs_in(&session.name));
    (shared.store.iter().flat_map(|store| redis_troubles(shared, store)))
        .chain(databases.filter_map(|session| session.trouble()))
        .chain(down.map(|(name, _)| format!("the queue {name:?} is not being consumed")))
        .chain(starting.map(|name| format!("the monitor of the queue {name:?} has yet to start")))
        .chain(unsettled)
        .chain(sequencers)
        .collect()
}

fn redis_troubles(shared: &Shared, store: &Store) -> Vec<String> {
    let unchecked = "Redis has yet to be compared with its witness in RabbitMQ";
    let is_checked = shared.witness.has_checked(&store.durability().borrow());
    let trouble = store.trouble().map(|error| error.to_string());
    store
        .loss()
        .into_iter()
        .chain(trouble.or((!is_checked).then(|| unchecked.to_owned())))
        .collect()
}

pub(super) fn describe(shared: &Shared, started: Instant) -> Report {
    let jobs = shared.types.iter().map(|job_type| {
        let metrics = &job_type.metrics;
        let report = JobReport {
            running: metrics.running.get().unsigned_abs(),
            waiting: metrics.waiting.get().unsigned_abs(),
            handler_down: !job_type.handler.is_up(),
            outcomes: metrics
                .outcomes
                .totals()
                .map(|(outcome, total)| (outcome.to_owned(), total))
                .collect(),
            runs: metrics.duration.get_sample_count(),
            run_seconds: metrics.duration.get_sample_sum(),
            run_buckets: buckets(&metrics.duration),
        };
        (job_type.name.to_string(), report)
    });
    let queues = shared.metrics.queues.iter();
    let (troubles, Activity { running, lines, tenants, youngest_run_ms }) =
        (troubles(shared), shared.activity.lock().clone());
    Report {
        id: shared.store.as_ref().map_or("", Store::session_id).to_owned(),
        host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        uptime_ms: started.elapsed().as_millis() as u64,
        ready: troubles.is_empty(),
        troubles,
        draining: shared.draining.is_cancelled(),
        slots: shared.config().pool.slots(),
        paused: queues.map(|(name, queue)| (name.clone(), queue.paused.get() == 1)).collect(),
        jobs: jobs.collect(),
        running,
        lines,
        tenants,
        youngest_run_ms,
        // This counts the Redis servers that have the latest writes, the primary included.
        redis_copies: shared.store.as_ref().map_or(0, Store::copies),
    }
}

fn buckets(histogram: &Histogram) -> Vec<(f64, u64)> {
    let metric = histogram.metric();
    let buckets = metric.get_histogram().get_bucket().iter();
    buckets.map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect()
}
