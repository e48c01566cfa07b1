//! Queues the daemon's log lines for a thread that writes them to standard error.
//!
//! Code that logs never waits. When standard error does not keep up, lines are dropped and counted.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder};

/// How many lines the queue holds. The queue takes 128 KiB, even while it is empty.
const CAPACITY: usize = 4096;
/// With this many lines waiting, the output of child processes is held back. That keeps the rest of
/// the queue for the daemon's own lines.
const THROTTLE_THRESHOLD: usize = 512;
/// A write that takes this long means that nobody reads, so nothing is gained by waiting for it.
const STUCK_WRITE_TIME: Duration = Duration::from_secs(1);
/// How long `flush` waits. The process must exit within 5 s of the drain's deadline, and the worker may use
/// 4.3 s of those to hand back its jobs and close.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

static SUBMITTED: AtomicUsize = AtomicUsize::new(0);
static WRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();
static WRITING_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

/// The sending end of the queue. Each write must be one whole line.
#[derive(Clone)]
pub(super) struct LogQueue(NonBlocking);

impl LogQueue {
    pub fn start() -> Self {
        let (queue, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(CAPACITY)
            .thread_name("logs")
            .finish(StderrWriter { dropped_reported: 0 });
        // Our `flush` replaces the guard. Dropped with a full queue, the guard prints to standard
        // output, which is often the same stuck pipe.
        std::mem::forget(guard);
        let _ = DROPPED.set(queue.error_counter());
        Self(queue)
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        SUBMITTED.fetch_add(1, Relaxed);
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The receiving end of the queue, which runs on the logging thread.
struct StderrWriter {
    dropped_reported: usize,
}

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        *WRITING_SINCE.lock() = Some(Instant::now());
        let _ = io::stderr().write_all(line);
        *WRITING_SINCE.lock() = None;
        WRITTEN.fetch_add(1, Relaxed);
        Ok(line.len())
    }

    /// Reports the lines dropped since the last report. The logging thread calls this whenever the
    /// queue has run empty.
    fn flush(&mut self) -> io::Result<()> {
        let total = dropped();
        let lines = total - std::mem::replace(&mut self.dropped_reported, total);
        if lines > 0 {
            warn!(lines, "log lines were dropped, because standard error did not take them");
        }
        Ok(())
    }
}

pub(super) fn dropped() -> usize {
    DROPPED.get().map_or(0, ErrorCounter::dropped_lines)
}

fn waiting() -> usize {
    SUBMITTED.load(Relaxed).saturating_sub(WRITTEN.load(Relaxed) + dropped())
}

/// Whether a source of many lines should wait, so that none is dropped.
pub(crate) fn is_catching_up() -> bool {
    waiting() >= THROTTLE_THRESHOLD
        && WRITING_SINCE.lock().is_none_or(|since| since.elapsed() < STUCK_WRITE_TIME)
}

/// Blocks until the queue is empty, or for `FLUSH_TIMEOUT` at most.
pub(crate) fn flush() {
    let started = Instant::now();
    while waiting() > 0 && started.elapsed() < FLUSH_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}
