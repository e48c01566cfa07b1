//! The `process` handler: long-lived children that take a line for each job and answer with one.
//!
//! Each child sits in a seat (`seats`), where a task keeps one running (`keeper`) and talks to it
//! (`conversation`). A call picks a seat, sends its job to that task and waits for the ending.

mod conversation;
mod keeper;
mod seats;
mod stdin;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::child::Program;
use super::{Ending, Stop, protocol, stop};
use crate::config::{HandlerConfig, Size};
use crate::job::Document;
use conversation::{Conversation, Order};
use seats::Seats;

/// How long a call, which holds its job's keys, waits for a child that is being replaced.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const FIRST_SEQ: u64 = 1;
const SHUT_DOWN: Duration = Duration::from_millis(1500);

pub(crate) struct Process {
    shared: Arc<Shared>,
    keepers: TaskTracker,
    next_seq: AtomicU64,
}

/// What the calls and the seats' tasks have in common.
struct Shared {
    job: String,
    program: Program,
    in_flight: usize,
    max_jobs: u64,
    reply_bound: Size,
    seats: Seats,
    closing: CancellationToken,
}

impl Process {
    pub(super) fn start(
        job: &str,
        config: &HandlerConfig,
        reply_bound: Size,
    ) -> Result<Self, String> {
        let shared = Arc::new(Shared {
            job: job.to_owned(),
            program: Program::find(config)?,
            in_flight: config.in_flight(),
            max_jobs: config.max_jobs.unwrap_or(u64::MAX),
            reply_bound,
            seats: Seats::new(config.processes(), config.in_flight()),
            closing: CancellationToken::new(),
        });
        let process =
            Self { shared, keepers: TaskTracker::new(), next_seq: AtomicU64::new(FIRST_SEQ) };
        for seat in 0..config.processes() {
            let first = Conversation::start(&process.shared, seat)?;
            first.open_seat();
            process.keepers.spawn(keeper::keep(Arc::clone(&process.shared), seat, first));
        }
        process.keepers.close();
        Ok(process)
    }

    pub(super) fn is_up(&self) -> bool {
        self.shared.seats.is_up()
    }

    pub(super) async fn ready(&self) {
        self.shared.seats.any_open().await;
    }

    pub(super) async fn call(&self, document: Document, mut stop: Stop) -> Ending {
        let child = tokio::select! {
            biased;
            child = self.shared.seats.take_room() => child,
            _ = stop::asked(&mut stop) => None,
            // In a block, so that the usual call makes no timer.
            () = async { sleep(WAIT_FOR_ROOM).await } => None,
        };
        let Some(child) = child else { return Ending::Unavailable };

        let seq = self.next_seq.fetch_add(1, Ordering::Relaxed);
        let line = protocol::encode_document(&document, seq);
        let (caller, mut ending) = oneshot::channel();
        // If the child has just ended, the order is dropped, and `caller` with it.
        let _ = child.send(Order::Run { seq, id: document.id, line, caller });
        stop.mark_changed();
        loop {
            tokio::select! {
                biased;
                ending = &mut ending => return ending.unwrap_or(Ending::Unavailable),
                force_at = stop::moved(&mut stop) => drop(child.send(Order::Stop { seq, force_at })),
            }
        }
    }

    pub(super) async fn shut_down(&self) {
        self.shared.closing.cancel();
        let _ = timeout(SHUT_DOWN, self.keepers.wait()).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.shared.closing.cancel();
    }
}
