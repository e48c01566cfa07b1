//! A child's stdin, which can tell afterwards how much of it the child read. When a child dies,
//! only the jobs that it had read spend an attempt.

use std::collections::VecDeque;
use std::future::pending;
use std::io::{self, PipeReader};

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;

/// How much of the write buffer stays allocated between jobs.
const KEPT_BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Stdin {
    writer: Option<Sender>,
    /// A second handle on the child's end, to count what is left in the pipe.
    reader: PipeReader,
    unsent: VecDeque<u8>,
    sent: u64,
}

impl Stdin {
    /// Makes the pipe, and returns our end and the child's end.
    pub fn new() -> io::Result<(Self, PipeReader)> {
        let (reader, writer) = io::pipe()?;
        let writer = Some(Sender::from_owned_fd(writer.into())?);
        Ok((Self { writer, reader: reader.try_clone()?, unsent: VecDeque::new(), sent: 0 }, reader))
    }

    /// Queues a line, and gives the offset at which it starts.
    pub fn push(&mut self, line: &[u8]) -> u64 {
        let offset = self.sent + self.unsent.len() as u64;
        self.unsent.extend(line);
        self.unsent.push_back(b'\n');
        offset
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Sends as many of the queued lines as one write takes. This method is cancel safe.
    pub async fn send(&mut self) {
        let Some(writer) = &mut self.writer else { return pending().await };
        let Ok(count) = writer.write(self.unsent.as_slices().0).await else { return self.close() };
        self.sent += count as u64;
        self.unsent.drain(..count);
        if self.unsent.is_empty() {
            self.unsent.shrink_to(KEPT_BUFFER_BYTES);
        }
    }

    /// Whether the child has read anything yet. It counts as having done so if the pipe cannot tell.
    pub fn has_been_read(&self) -> bool {
        rustix::io::ioctl_fionread(&self.reader).map_or(true, |unread| unread < self.sent)
    }

    pub fn close(&mut self) {
        self.writer = None;
    }

    /// Returns how many bytes the child read before it ended.
    pub fn into_bytes_read(mut self) -> u64 {
        // With no writer left, the read ends where the pipe does.
        self.close();
        self.sent.saturating_sub(io::copy(&mut self.reader, &mut io::sink()).unwrap_or(0))
    }
}
