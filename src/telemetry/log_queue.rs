//! The daemon's log lines on their way to standard error, which a thread of their own writes.
//!
//! Whoever logs never waits. When standard error does not keep up, lines are dropped and counted.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder};

/// The lines that can wait. Their places take 128 KiB, even while they are empty.
const CAPACITY: usize = 4096;
/// Children's output is held back at this many, which keeps the rest for the daemon's own lines.
const CROWDED: usize = 512;
/// A write that takes this long means that nobody reads, so nothing is gained by waiting for it.
const STUCK: Duration = Duration::from_secs(1);
/// What a drain leaves of the 5 s within which the process is gone.
const FLUSH: Duration = Duration::from_millis(400);

static OFFERED: AtomicUsize = AtomicUsize::new(0);
static WRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();
static WRITING_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

/// Takes a whole line with each write.
#[derive(Clone)]
pub(super) struct Queue(NonBlocking);

impl Queue {
    pub fn start() -> Self {
        let (queue, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(CAPACITY)
            .thread_name("logs")
            .finish(Stderr { dropped_reported: 0 });
        // `flush` takes its place: with a full queue the guard prints to standard output, which is
        // often the same stuck pipe.
        std::mem::forget(guard);
        let _ = DROPPED.set(queue.error_counter());
        Self(queue)
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        OFFERED.fetch_add(1, Relaxed);
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Stderr {
    dropped_reported: usize,
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        *WRITING_SINCE.lock() = Some(Instant::now());
        let _ = io::stderr().write_all(line);
        *WRITING_SINCE.lock() = None;
        WRITTEN.fetch_add(1, Relaxed);
        Ok(line.len())
    }

    /// Called whenever the queue has run empty.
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
    OFFERED.load(Relaxed).saturating_sub(WRITTEN.load(Relaxed) + dropped())
}

/// Whether a source of many lines should wait, so that none is dropped.
pub(crate) fn is_catching_up() -> bool {
    waiting() >= CROWDED && WRITING_SINCE.lock().is_none_or(|since| since.elapsed() < STUCK)
}

/// Blocks until the queue is empty, or for `FLUSH` at most.
pub(crate) fn flush() {
    let started = Instant::now();
    while waiting() > 0 && started.elapsed() < FLUSH {
        std::thread::sleep(Duration::from_millis(1));
    }
}
