//! What a child prints, read in bounded memory.

use std::mem;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, ChildStdout};
use tokio::task::coop::{consume_budget, unconstrained};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::telemetry::log_queue;

pub(in crate::handler) const MAX_LOG_LINE: usize = 8 << 10;
/// The bytes of output that an error carries.
const TAIL: usize = 1500;
/// After so many lines in a row from stderr, stdout is read.
const MAX_STDERR_STREAK: u32 = 256;
/// How long the pipes of a group that is gone are waited on. A process that left it may hold them open.
const LAST_READ: Duration = Duration::from_millis(250);
/// Reading pauses after every so many logged lines. A child that prints without end then waits on
/// its pipe, and leaves the thread, the CPU and the log to other jobs.
const LINES_BETWEEN_PAUSES: u32 = 128;
const PAUSE: Duration = Duration::from_millis(1);
/// For how long reading still pauses once the group is gone.
const LAST_PAUSES: Duration = Duration::from_secs(2);
/// More than two pipes and their buffers hold.
const IN_PIPES: usize = 160 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::handler) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

pub(in crate::handler) struct Line {
    pub stream: Stream,
    /// Without the newline.
    pub bytes: Vec<u8>,
    /// It passed the limit, and its rest is dropped.
    pub cut: bool,
}

/// A child's two streams, line by line.
pub(in crate::handler) struct Output {
    stdout: Lines<ChildStdout>,
    stderr: Lines<ChildStderr>,
    stderr_streak: u32,
    pub pace: Pace,
    last_read: Option<LastRead>,
}

/// The reading of the pipes of a group that is gone.
#[derive(Clone, Copy)]
struct LastRead {
    began: Instant,
    bytes: usize,
}

impl Output {
    pub(super) fn new(stdout: ChildStdout, stderr: ChildStderr, longest_line: usize) -> Self {
        Self {
            stdout: Lines::new(Stream::Stdout, stdout, longest_line),
            stderr: Lines::new(Stream::Stderr, stderr, MAX_LOG_LINE),
            stderr_streak: 0,
            pace: Pace::default(),
            last_read: None,
        }
    }

    /// `None` once both streams have ended. Cancel safe.
    ///
    /// stderr goes first, so that what a job logs is seen before the reply that ends the job.
    pub async fn next(&mut self) -> Option<Line> {
        self.pace.pause_if_due().await;
        // Lines that are already in the buffer would otherwise never let another task run.
        consume_budget().await;
        self.read().await
    }

    async fn read(&mut self) -> Option<Line> {
        if self.stderr_streak >= MAX_STDERR_STREAK {
            self.stderr_streak = 0;
            if let Some(Some(line)) = self.stdout.next().now_or_never() {
                return Some(line);
            }
        }
        let line = tokio::select! {
            biased;
            Some(line) = self.stderr.next() => line,
            Some(line) = self.stdout.next() => line,
            else => return None,
        };
        self.stderr_streak = if line.stream == Stream::Stderr { self.stderr_streak + 1 } else { 0 };
        Some(line)
    }

    /// As `next`, for when the child's group is gone.
    pub async fn next_left(&mut self) -> Option<Line> {
        let last =
            self.last_read.get_or_insert_with(|| LastRead { began: Instant::now(), bytes: 0 });
        let LastRead { began, bytes } = *last;
        let _ = timeout_at(began + LAST_PAUSES, self.pace.pause_if_due()).await;
        consume_budget().await;
        // Past the deadline this still gives a line that is ready, so what the group wrote is all read.
        let is_over = bytes > IN_PIPES && began.elapsed() > LAST_READ;
        if !is_over
            && let Ok(line) = timeout_at(began + LAST_READ, unconstrained(self.read())).await
        {
            let bytes = bytes + line.as_ref().map_or(0, |line| line.bytes.len() + 1);
            self.last_read = Some(LastRead { began, bytes });
            return line;
        }
        self.stderr.abandon().or_else(|| self.stdout.abandon())
    }

    /// Whether stdout stands in the middle of a line.
    pub fn is_mid_line(&self) -> bool {
        !self.stdout.partial.is_empty()
    }
}

/// Keeps a child's output to a rate that the log can take.
#[derive(Default)]
pub(in crate::handler) struct Pace {
    lines: u32,
    paused_until: Option<Instant>,
}

impl Pace {
    pub fn count_line(&mut self) {
        self.lines = self.lines.saturating_add(1);
    }

    /// Called after a reply too: a child that prints a little with each of many jobs need not pause.
    pub fn reset_if_log_has_room(&mut self) {
        if !log_queue::is_catching_up() {
            self.lines = 0;
        }
    }

    fn is_due(&self) -> bool {
        self.lines >= LINES_BETWEEN_PAUSES
    }

    /// Cancel safe.
    pub async fn pause_if_due(&mut self) {
        while self.is_due() {
            sleep_until(*self.paused_until.get_or_insert_with(|| Instant::now() + PAUSE)).await;
            self.paused_until = None;
            self.reset_if_log_has_room();
        }
    }
}

struct Lines<R> {
    stream: Stream,
    /// `None` once it has ended.
    reader: Option<BufReader<R>>,
    limit: usize,
    partial: Vec<u8>,
    /// Within the rest of a line that was cut.
    skipping: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    fn new(stream: Stream, reader: R, limit: usize) -> Self {
        Self {
            stream,
            reader: Some(BufReader::new(reader)),
            limit,
            partial: Vec::new(),
            skipping: false,
        }
    }

    /// A line that is too long is given as soon as it passes the limit. Cancel safe.
    async fn next(&mut self) -> Option<Line> {
        loop {
            let room = (self.limit + 1).saturating_sub(self.partial.len());
            let read =
                self.reader.as_mut()?.take(room as u64).read_until(b'\n', &mut self.partial).await;
            let ended = self.partial.pop_if(|last| *last == b'\n').is_some();
            let cut = !ended && self.partial.len() > self.limit;
            if read.is_err() || !(ended || cut) {
                return self.abandon();
            }
            let bytes = mem::take(&mut self.partial);
            if !mem::replace(&mut self.skipping, cut) {
                return Some(Line { stream: self.stream, bytes, cut });
            }
        }
    }

    /// Reads no more, and gives the line that was begun.
    fn abandon(&mut self) -> Option<Line> {
        self.reader = None;
        let bytes = mem::take(&mut self.partial);
        (!bytes.is_empty() && !self.skipping).then_some(Line {
            stream: self.stream,
            bytes,
            cut: false,
        })
    }
}

/// A line as it can be logged: of bounded length, and with nothing that a terminal would act on.
pub(in crate::handler) fn printable(line: &[u8]) -> String {
    let kept = &line[..line.len().min(MAX_LOG_LINE)];
    let mut text = String::with_capacity(kept.len());
    for character in String::from_utf8_lossy(kept.trim_ascii_end()).chars() {
        if character.is_control() && character != '\t' {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    if kept.len() < line.len() {
        text.push('…');
    }
    text
}

/// The end of a child's output, which is where a stack trace says what went wrong.
#[derive(Default)]
pub(in crate::handler) struct Tail(String);

impl Tail {
    pub fn push(&mut self, line: &str) {
        self.0.push('\n');
        self.0.push_str(line);
        let excess = self.0.ceil_char_boundary(self.0.len().saturating_sub(TAIL));
        self.0.drain(..excess);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The output as a clause of an error, if there was any.
    pub fn clause(&self) -> Option<String> {
        Some(self.0.trim())
            .filter(|tail| !tail.is_empty())
            .map(|tail| format!("its last output: {tail}"))
    }

    pub fn after(&self, error: impl std::fmt::Display) -> String {
        self.clause().map_or_else(|| error.to_string(), |clause| format!("{error}; {clause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_line_is_cut_and_the_next_one_is_whole() {
        let mut lines = Lines::new(Stream::Stdout, &b"1234\n123456789abcdef\n\nlast"[..], 4);
        let mut seen = Vec::new();
        while let Some(line) = lines.next().await {
            seen.push((String::from_utf8(line.bytes).unwrap(), line.cut));
        }
        let expected = [("1234", false), ("12345", true), ("", false), ("last", false)];
        assert_eq!(seen, expected.map(|(text, cut)| (text.to_owned(), cut)));
    }

    #[test]
    fn printed_output_cannot_steer_a_terminal() {
        assert_eq!(printable(b"\x1b[2Ja\rb\xff\r"), "\\u{1b}[2Ja\\rb\u{fffd}");
    }

    #[test]
    fn the_tail_keeps_the_end_of_any_amount_of_output() {
        let mut tail = Tail::default();
        (0..1000).for_each(|_| tail.push("ééé"));
        tail.push("KeyError");
        assert!(tail.0.len() <= TAIL && tail.after("failed").ends_with("ééé\nKeyError"));
    }
}
