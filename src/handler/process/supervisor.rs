//! Replaces a member's child whenever it ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::child::{Child, Gone};
use super::shared::Shared;
use crate::handler::breaker::backoff;

/// How long a child must stay alive before it is given jobs, once its member is failing.
const MIN_UPTIME: Duration = Duration::from_secs(1);
/// A child that reads a job and dies may have met a bad job. After so many such children in a row,
/// it is more likely that none can start.
const MAX_EARLY_DEATHS: u32 = 3;

pub(super) async fn supervise(shared: Arc<Shared>, member: usize, first: Child) {
    let mut gone = first.run(None).await;
    // Children in a row that died with no job answered.
    let mut deaths = 0_u32;
    while !shared.closing.is_cancelled() {
        let (mut pause, mut failing) = (Duration::ZERO, false);
        if let Gone::Died { answered: false, read_a_job, .. } = gone {
            deaths = deaths.saturating_add(1);
            (pause, failing) = (backoff(deaths), !read_a_job || deaths >= MAX_EARLY_DEATHS);
        } else {
            deaths = 0;
        }
        if let Gone::Died { error, .. } = gone {
            warn!(
                job = shared.job,
                handler = shared.name,
                error,
                pause_ms = pause.as_millis() as u64,
                "a child ended; starting another"
            );
        }
        if failing {
            shared.pool.mark_failing(member);
        }
        if !pause.is_zero() && shared.closing.run_until_cancelled(sleep(pause)).await.is_none() {
            return;
        }
        gone = match Child::start(&shared, member) {
            Ok(child) => child.run(Some(if failing { MIN_UPTIME } else { Duration::ZERO })).await,
            Err(error) => Gone::Died { error, answered: false, read_a_job: false },
        };
    }
}
