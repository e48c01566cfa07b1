//! Handles each line that a child writes: a reply, an update, a command, or output for the log.

use tokio::time::Instant;
use tracing::{info, warn};

use super::pending_call::{PendingCall, StopCause};
use super::{ChildTask, FIRST_REPLY_WARNING, TIME_TO_EXIT};
use crate::handler::child::{OutputLine, Stream, printable, resident_memory};
use crate::handler::process::request::CallSubject;
use crate::handler::protocol::{self, CutOffLine, ParsedLine, UpdateLine};
use crate::handler::stop::STOP_GRACE;
use crate::job::{Reply, StopReason};

impl ChildTask {
    pub(super) fn handle_line(&mut self, line: &OutputLine) {
        if line.stream == Stream::Stderr {
            return self.log(line);
        }
        if line.is_truncated {
            return self.handle_too_large(line);
        }
        if self.carry_out_command(&line.bytes) {
            return;
        }
        let (parsed, start) = protocol::find_reply_in_line(&line.bytes);
        let seq = match &parsed {
            ParsedLine::Reply { seq, .. } | ParsedLine::Update(UpdateLine { seq, .. }) => *seq,
            ParsedLine::Malformed(cause) => return self.warn_of_malformed(line, cause.clone()),
            ParsedLine::Output => return self.log(line),
        };
        // The child printed other text first, on the same line.
        if start > 0 && self.running.contains_key(&seq) {
            self.log(&OutputLine { bytes: line.bytes[..start].to_vec(), ..*line });
        }
        match (parsed, self.running.get_mut(&seq)) {
            (ParsedLine::Reply { reply, update, .. }, Some(call)) => {
                if !matches!(reply, Reply::Done(_)) {
                    call.status().update(update);
                }
                self.answer(seq, reply);
            }
            (ParsedLine::Update(update), Some(call)) => {
                if let Some(sent) = &mut call.stop_notice {
                    sent.is_acknowledged |= update.stopping;
                }
                call.status().update(update.into_update());
                // The child evidently flushes its stdout.
                self.first_reply_due = None;
            }
            // One thread may answer a stop notice while another replies for the job.
            (ParsedLine::Update(_), None) => {}
            _ => self.warn_of_malformed(line, format!("no running job has the `seq` {seq}")),
        }
    }

    /// Passes a reply to its caller, unless the reply is to be ignored because the child is being
    /// stopped.
    fn answer(&mut self, seq: u64, reply: Reply) {
        // Once the child has had TERM, a stopped job keeps its keys until the process group has exited. The failure of
        // any other job may have been caused by that TERM, so it must not spend an attempt.
        let is_stopped = self.running.get(&seq).is_some_and(|call| call.stop_cause.is_some());
        if self.is_stopping() && (is_stopped || !matches!(reply, Reply::Done(_))) {
            return;
        }
        let Some(call) = self.running.remove(&seq) else { return };
        self.output.throttle.reset_if_log_has_room();
        self.first_reply_due = None;
        if self.running.is_empty() {
            self.tail.clear();
            self.malformed = None;
        }
        // The capacity is released first, so that the call which follows this one finds it.
        match call.subject {
            CallSubject::Job { .. } => self.note_answered_job(seq),
            CallSubject::Ending { .. } => self.time_oldest_ending(),
        }
        call.answer(reply);
    }

    fn note_answered_job(&mut self, seq: u64) {
        self.answered += 1;
        if let Some(monitor) = &self.context.monitor {
            monitor.remove_call(seq);
        }
        if let Some(max_memory) = self.context.max_memory.filter(|_| !self.has_outgrown)
            && let Some(bytes) = resident_memory(self.pid).filter(|&bytes| bytes > max_memory.0)
        {
            let (job, handler) = (&self.context.job_name, &self.context.handler_name);
            info!(job, handler, bytes, "a child has more than max_memory, and is replaced");
            self.has_outgrown = true;
            self.stop_taking_calls();
        }
        if let Some(child_index) = self.pool_index {
            self.context.pool.release_capacity(child_index);
        }
    }

    /// Handles a line on stdout that is past `bounds.reply`.
    fn handle_too_large(&mut self, line: &OutputLine) {
        match protocol::parse_cut_off_line(&line.bytes) {
            Some(CutOffLine::Reply(seq)) => {
                self.answer(seq, protocol::too_large(self.context.reply_bound))
            }
            Some(CutOffLine::Checkpoint(seq)) => {
                let force_at = Instant::now() + STOP_GRACE;
                self.stop_call(seq, StopCause::CheckpointTooLarge, StopReason::Cancel, force_at);
            }
            None if line.bytes.starts_with(b"{") && !self.running.is_empty() => {
                // The line may be the reply to any of the jobs, and the others may still be running.
                for call in self.running.values_mut() {
                    call.stop_cause.get_or_insert(StopCause::TooLarge);
                }
                self.stop_child(Instant::now() + TIME_TO_EXIT);
            }
            None => self.log(line),
        }
    }

    /// Returns the call that the child's output belongs to, if the child has just one.
    fn only_call(&self) -> Option<&PendingCall> {
        self.running.values().next().filter(|_| self.running.len() == 1)
    }

    fn only_job_id(&self) -> Option<&str> {
        self.only_call().map(|call| &*call.subject.document().id)
    }

    fn job_name(&self) -> Option<&str> {
        self.context
            .job_name
            .as_deref()
            .or_else(|| self.only_call().map(|call| &*call.subject.document().job))
    }

    fn log(&mut self, line: &OutputLine) {
        self.output.throttle.count_line();
        let text = printable(&line.bytes);
        if !text.is_empty() {
            info!(
                job = self.job_name(),
                handler = self.context.handler_name,
                id = self.only_job_id(),
                stream = line.stream.name(),
                "{text}"
            );
            self.tail.push(&text);
        }
    }

    fn warn_of_malformed(&mut self, line: &OutputLine, cause: String) {
        self.log(line);
        let error = printable(cause.as_bytes());
        warn!(
            job = self.job_name(),
            handler = self.context.handler_name,
            id = self.only_job_id(),
            error,
            "a line looks like a reply, but is malformed"
        );
        self.malformed = Some(error);
    }

    pub(super) fn warn_of_missing_reply(&mut self) {
        self.first_reply_due = None;
        let (job, id, hint) = (self.job_name(), self.only_job_id(), self.explain_missing_reply());
        warn!(
            job,
            id,
            hint,
            "the first job has had no reply for {FIRST_REPLY_WARNING:?}; it may just be slow"
        );
    }

    pub(super) fn explain_missing_reply(&self) -> String {
        match &self.malformed {
            Some(cause) => format!("the child wrote a malformed reply ({cause})"),
            None if self.output.is_mid_line() => {
                "the child began a line on stdout, but a reply must end with a newline".into()
            }
            None if self.answered == 0 => {
                "the child has never replied; if it prints a reply, it must flush stdout".into()
            }
            None => "the child did not reply".into(),
        }
    }
}
