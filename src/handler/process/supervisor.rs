//! Runs one of a handler's processes, and replaces it whenever it ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::child_task::{ChildEnd, ChildTask};
use super::context::{ProcessContext, ProcessRole};
use super::request::ChildRequest;
use crate::handler::breaker::pause_after_failures;

/// How long a new child must stay alive before it is given jobs, if the children before it kept
/// failing.
const MIN_UPTIME: Duration = Duration::from_secs(1);
/// A child that reads a job and dies may have met a bad job. After so many such children in a row,
/// it is more likely that none can start.
const MAX_EARLY_DEATHS: u32 = 3;
/// If no new child can start beside one that has a stuck call, that one has this long to finish its other jobs.
const MAX_REPLACEMENT_WAIT: Duration = Duration::from_secs(60);
/// A plain child that is still cleaning up after this long is replaced all the same, so that jobs do not wait for it.
const MAX_CLEAN_UP_WAIT: Duration = Duration::from_secs(1);

pub(super) async fn supervise(context: Arc<ProcessContext>, role: ProcessRole, first: ChildTask) {
    let already_takes_calls = None;
    let first_end = first.run(already_takes_calls).await;
    let Some(stuck) = keep_replacing(&context, role, first_end).await else { return };
    // A handler has one monitor at a time, and new jobs must not wait for this one's other jobs. So the two roles part for
    // good: a plain child starts now, and a separate monitor once the process that had both has ended.
    let monitors = async {
        stuck.finish_calls().await;
        keep_replacing(&context, ProcessRole::Monitor, ChildEnd::Retired).await
    };
    tokio::join!(monitors, keep_replacing(&context, ProcessRole::Child(0), ChildEnd::Retired));
}

/// Starts a process after each end, until the handler shuts down. A process that has a stuck call and `may_separate`
/// is returned instead.
async fn keep_replacing(
    context: &Arc<ProcessContext>,
    role: ProcessRole,
    mut child_end: ChildEnd,
) -> Option<Box<ChildTask>> {
    // This counts the children in a row that died with no job answered.
    let mut deaths = 0_u32;
    // These children have been replaced because of a stuck call, and are finishing their other jobs.
    let mut replaced = JoinSet::new();
    // These children are no longer needed, and are cleaning up.
    let mut retiring = JoinSet::new();
    loop {
        if let ChildEnd::NoLongerNeeded(child) = child_end {
            retiring.spawn(child.retire());
            let _ = timeout(MAX_CLEAN_UP_WAIT, wait_until_at_most(0, &mut retiring)).await;
            // Children that never exit must not fill the memory, and a handler has only one monitor.
            wait_until_at_most(usize::from(!role.is_monitor()), &mut retiring).await;
            child_end = ChildEnd::Retired;
        }
        if let ChildEnd::HasStuckCall(child) = child_end {
            if child.may_separate {
                return Some(child);
            }
            let requests = child.requests();
            replaced.spawn(child.finish_calls());
            while replaced.try_join_next().is_some() {}
            // Jobs that keep getting stuck must not fill the memory with processes, and a handler has only one monitor.
            if replaced.len() > usize::from(!role.is_monitor()) {
                role.child_index().inspect(|&index| context.pool.mark_failing(index));
                if timeout(MAX_REPLACEMENT_WAIT, replaced.join_next()).await.is_err() {
                    let _ = requests.send(ChildRequest::StopChild);
                    replaced.join_next().await;
                }
            }
            child_end = ChildEnd::Retired;
        }
        if context.shutdown.is_cancelled() {
            break;
        }
        let mut pause = Duration::ZERO;
        let mut failing = false;
        if let ChildEnd::Died { answered: false, read_a_job, .. } = child_end {
            deaths = deaths.saturating_add(1);
            pause = pause_after_failures(deaths);
            failing = !read_a_job || deaths >= MAX_EARLY_DEATHS;
        } else {
            deaths = 0;
        }
        if let ChildEnd::Died { error, .. } = child_end {
            warn!(
                job = context.job_name,
                handler = context.handler_name,
                error,
                pause_ms = pause.as_millis() as u64,
                "{} ended; starting another",
                if role == ProcessRole::Monitor { "the monitor" } else { "a child" }
            );
        }
        if let Some(child_index) = role.child_index().filter(|_| failing) {
            context.pool.mark_failing(child_index);
        }
        if !pause.is_zero() && context.shutdown.run_until_cancelled(sleep(pause)).await.is_none() {
            break;
        }
        child_end = match ChildTask::start(context, role) {
            Ok(child) => child.run(Some(if failing { MIN_UPTIME } else { Duration::ZERO })).await,
            Err(error) => ChildEnd::Died { error, answered: false, read_a_job: false },
        };
    }
    wait_until_at_most(0, &mut replaced).await;
    wait_until_at_most(0, &mut retiring).await;
    None
}

async fn wait_until_at_most(count: usize, children: &mut JoinSet<()>) {
    while children.len() > count {
        children.join_next().await;
    }
}
