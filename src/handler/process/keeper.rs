//! Keeps a child running in one seat.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::Shared;
use super::conversation::{Conversation, Parting};
use crate::handler::breaker::backoff;

/// How long a child must stay alive before it is given jobs, once its seat is failing.
const PROBATION: Duration = Duration::from_secs(1);
/// A child that reads a job and dies may have met a bad job. After so many such children in a row,
/// it is more likely that none can start.
const DOUBTFUL_STARTS: u32 = 3;

pub(super) async fn keep(shared: Arc<Shared>, seat: usize, first: Conversation) {
    let mut parting = first.run(None).await;
    // Children in a row that died with no job answered.
    let mut deaths = 0_u32;
    while !shared.closing.is_cancelled() {
        let (mut pause, mut failing) = (Duration::ZERO, false);
        if let Parting::Died { answered: false, read_a_job, .. } = parting {
            deaths = deaths.saturating_add(1);
            (pause, failing) = (backoff(deaths), !read_a_job || deaths >= DOUBTFUL_STARTS);
        } else {
            deaths = 0;
        }
        if let Parting::Died { error, .. } = parting {
            warn!(
                job = shared.job,
                error,
                pause_ms = pause.as_millis() as u64,
                "a child ended; starting another"
            );
        }
        if failing {
            shared.seats.mark_failing(seat);
        }
        if !pause.is_zero() && shared.closing.run_until_cancelled(sleep(pause)).await.is_none() {
            return;
        }
        parting = match Conversation::start(&shared, seat) {
            Ok(conversation) => {
                conversation.run(Some(if failing { PROBATION } else { Duration::ZERO })).await
            }
            Err(error) => Parting::Died { error, answered: false, read_a_job: false },
        };
    }
}
