//! A *series* is a row of jobs of an ordered queue, each of which waits only for jobs before it in that row. The first
//! has its turn. The sequencer gives them all to its own replica as local deliveries, so a busy key need not wait for the
//! sequencer after each job, and jobs with `commit = "grouped"` can form groups.
//!
//! The dispatcher then keeps their order. If a job of the series is not done, or takes long, the dispatcher *cuts* the
//! series: the later jobs go back to the sequencer, and wait there for their turn like any other.
//!
//! - `forming` is the sequencer's side, which chooses the jobs of each series.
//! - `progress` is the dispatcher's side, which says when each of them may lock, start and be settled.

pub(super) mod forming;
pub(super) mod progress;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

/// A job that takes less than this is *quick*. The trip through the broker would be much of its time.
pub(super) const QUICK_JOB: Duration = Duration::from_millis(25);

pub(super) type SeriesId = u64;

/// What the sequencer and the dispatcher share of one series.
#[derive(Clone, Debug)]
pub(super) struct SeriesHandle {
    pub id: SeriesId,
    is_cut: Arc<AtomicBool>,
}

impl SeriesHandle {
    fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), is_cut: Arc::default() }
    }

    /// Whether the series takes no more jobs. Only the dispatcher sets this, so its own view is never late.
    pub fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::Relaxed)
    }

    pub fn cut(&self) {
        self.is_cut.store(true, Ordering::Relaxed);
    }
}
