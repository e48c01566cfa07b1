//! Makes a child's output fit for the log and for error messages: limited in rate and in length,
//! and free of control characters.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::telemetry::log_queue;

pub(in crate::handler) const MAX_LOG_LINE: usize = 8 << 10;
/// How many bytes of output an error carries.
const TAIL_BYTES: usize = 1500;
/// Reading pauses after every so many logged lines. A child that prints without end then waits on
/// its pipe, and leaves the thread, the CPU and the log to other jobs.
const LINES_BETWEEN_PAUSES: u32 = 128;
const PAUSE: Duration = Duration::from_millis(1);

/// Keeps a child's output to a rate that the log can take.
#[derive(Default)]
pub(in crate::handler) struct LogThrottle {
    lines: u32,
    paused_until: Option<Instant>,
}

impl LogThrottle {
    pub fn count_line(&mut self) {
        self.lines = self.lines.saturating_add(1);
    }

    /// Starts the count of lines again, unless the log is behind. This is also called after each
    /// reply, as a child that prints a little with each of many jobs need not pause.
    pub fn reset_if_log_has_room(&mut self) {
        if !log_queue::is_catching_up() {
            self.lines = 0;
        }
    }

    /// Pauses if enough lines have been logged, and for as long as the log is behind. This method
    /// is cancel safe.
    pub async fn pause_if_due(&mut self) {
        while self.lines >= LINES_BETWEEN_PAUSES {
            sleep_until(*self.paused_until.get_or_insert_with(|| Instant::now() + PAUSE)).await;
            self.paused_until = None;
            self.reset_if_log_has_room();
        }
    }
}

/// Returns a line as it can be logged: of bounded length, and with nothing that a terminal would
/// act on.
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
pub(in crate::handler) struct OutputTail(String);

impl OutputTail {
    pub fn push(&mut self, line: &str) {
        self.0.push('\n');
        self.0.push_str(line);
        let excess = self.0.ceil_char_boundary(self.0.len().saturating_sub(TAIL_BYTES));
        self.0.drain(..excess);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Returns the output as a clause for an error message, if there was any output.
    pub fn clause(&self) -> Option<String> {
        let tail = self.0.trim();
        (!tail.is_empty()).then(|| format!("its last output: {tail}"))
    }

    pub fn appended_to(&self, error: impl std::fmt::Display) -> String {
        self.clause().map_or_else(|| error.to_string(), |clause| format!("{error}; {clause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printed_output_cannot_control_a_terminal() {
        assert_eq!(printable(b"\x1b[2Ja\rb\xff\r"), "\\u{1b}[2Ja\\rb\u{fffd}");
    }

    #[test]
    fn the_tail_keeps_the_end_of_any_amount_of_output() {
        let mut tail = OutputTail::default();
        (0..1000).for_each(|_| tail.push("ééé"));
        tail.push("KeyError");
        assert!(
            tail.0.len() <= TAIL_BYTES && tail.appended_to("failed").ends_with("ééé\nKeyError")
        );
    }
}
