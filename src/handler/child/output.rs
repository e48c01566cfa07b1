//! Reads a child's stdout and stderr line by line, in bounded memory.

use std::mem;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, ChildStdout};
use tokio::task::coop::{consume_budget, unconstrained};
use tokio::time::{Instant, timeout_at};

use super::logging::{LogThrottle, MAX_LOG_LINE};

/// After so many lines in a row from stderr, stdout is read.
const MAX_STDERR_STREAK: u32 = 256;
/// How long the pipes are waited on once the process group has exited. A process that left the
/// process group may hold them open.
const FINAL_READ_TIMEOUT: Duration = Duration::from_millis(250);
/// For how long the throttle still applies once the process group has exited.
const FINAL_THROTTLE_TIME: Duration = Duration::from_secs(2);
/// More bytes than two pipes and their buffers hold. Output past this was written after the process
/// group exited.
const MAX_BUFFERED_BYTES: usize = 160 << 10;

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

pub(in crate::handler) struct OutputLine {
    pub stream: Stream,
    /// The line's bytes, without the newline.
    pub bytes: Vec<u8>,
    /// Whether the line was longer than the limit. The rest of such a line is dropped.
    pub is_truncated: bool,
}

pub(in crate::handler) struct ChildOutput {
    stdout: LineReader<ChildStdout>,
    stderr: LineReader<ChildStderr>,
    stderr_streak: u32,
    pub throttle: LogThrottle,
    final_read: Option<FinalRead>,
}

/// The progress of reading what is left in the pipes after the process group has exited.
#[derive(Clone, Copy)]
struct FinalRead {
    began: Instant,
    bytes: usize,
}

impl ChildOutput {
    pub(super) fn new(stdout: ChildStdout, stderr: ChildStderr, longest_line: usize) -> Self {
        Self {
            stdout: LineReader::new(Stream::Stdout, stdout, longest_line),
            stderr: LineReader::new(Stream::Stderr, stderr, MAX_LOG_LINE),
            stderr_streak: 0,
            throttle: LogThrottle::default(),
            final_read: None,
        }
    }

    /// Returns the next line, or `None` once both streams have ended. This method is cancel safe.
    ///
    /// stderr goes first, so that what a job logs is seen before the reply that ends the job.
    pub async fn next(&mut self) -> Option<OutputLine> {
        self.throttle.pause_if_due().await;
        // Lines that are already in the buffer would otherwise never let another task run.
        consume_budget().await;
        self.read().await
    }

    async fn read(&mut self) -> Option<OutputLine> {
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

    /// Returns the next line that is left in the pipes after the process group has exited. Unlike
    /// `next`, this gives up on pipes that stay open.
    pub async fn next_after_exit(&mut self) -> Option<OutputLine> {
        let last =
            self.final_read.get_or_insert_with(|| FinalRead { began: Instant::now(), bytes: 0 });
        let FinalRead { began, bytes } = *last;
        let _ = timeout_at(began + FINAL_THROTTLE_TIME, self.throttle.pause_if_due()).await;
        consume_budget().await;
        // Past the deadline the read still gives a line that is ready, so all that the process
        // group wrote is read.
        let is_over = bytes > MAX_BUFFERED_BYTES && began.elapsed() > FINAL_READ_TIMEOUT;
        if !is_over
            && let Ok(line) =
                timeout_at(began + FINAL_READ_TIMEOUT, unconstrained(self.read())).await
        {
            let bytes = bytes + line.as_ref().map_or(0, |line| line.bytes.len() + 1);
            self.final_read = Some(FinalRead { began, bytes });
            return line;
        }
        self.stderr.close().or_else(|| self.stdout.close())
    }

    /// Whether stdout stands in the middle of a line.
    pub fn is_mid_line(&self) -> bool {
        !self.stdout.partial.is_empty()
    }
}

/// Splits one stream into lines. A line of more than `limit` bytes is cut to `limit + 1`.
struct LineReader<R> {
    stream: Stream,
    /// The reader, or `None` once the stream has ended.
    reader: Option<BufReader<R>>,
    limit: usize,
    partial: Vec<u8>,
    /// Whether the reader is within the rest of a truncated line.
    skipping: bool,
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    fn new(stream: Stream, reader: R, limit: usize) -> Self {
        let reader = Some(BufReader::new(reader));
        Self { stream, reader, limit, partial: Vec::new(), skipping: false }
    }

    /// Returns the next line. One that is too long is returned as soon as it passes the limit. This
    /// method is cancel safe.
    async fn next(&mut self) -> Option<OutputLine> {
        loop {
            let room = (self.limit + 1).saturating_sub(self.partial.len());
            let read =
                self.reader.as_mut()?.take(room as u64).read_until(b'\n', &mut self.partial).await;
            let ended = self.partial.pop_if(|last| *last == b'\n').is_some();
            let is_truncated = !ended && self.partial.len() > self.limit;
            if read.is_err() || !(ended || is_truncated) {
                return self.close();
            }
            let bytes = mem::take(&mut self.partial);
            if !mem::replace(&mut self.skipping, is_truncated) {
                return Some(OutputLine { stream: self.stream, bytes, is_truncated });
            }
        }
    }

    /// Stops reading, and returns the unfinished line, if there is one.
    fn close(&mut self) -> Option<OutputLine> {
        self.reader = None;
        let bytes = mem::take(&mut self.partial);
        let has_line = !bytes.is_empty() && !self.skipping;
        has_line.then_some(OutputLine { stream: self.stream, bytes, is_truncated: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_line_is_cut_and_the_next_one_is_whole() {
        let mut lines = LineReader::new(Stream::Stdout, &b"1234\n123456789abcdef\n\nlast"[..], 4);
        let mut seen = Vec::new();
        while let Some(line) = lines.next().await {
            seen.push((String::from_utf8(line.bytes).unwrap(), line.is_truncated));
        }
        let expected = [("1234", false), ("12345", true), ("", false), ("last", false)];
        assert_eq!(seen, expected.map(|(text, is_truncated)| (text.to_owned(), is_truncated)));
    }
}
