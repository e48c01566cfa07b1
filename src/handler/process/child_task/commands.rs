//! Carries out the commands of a child or a monitor, and enforces the timeouts that are not the job's own: those that a
//! child has set, and that of a monitor for an ending.

use std::time::Duration;

use tokio::time::Instant;

use super::ChildTask;
use super::pending_call::{OwnTimeout, StopCause};
use crate::handler::process::monitor::MonitorEvent;
use crate::handler::process::request::{CallSubject, ChildRequest};
use crate::handler::protocol::{Command, Notice, parse_command};
use crate::job::MAX_DELAY;

/// A child that has passed a timeout of its own is killed this long after TERM. It could have left itself more time.
const OWN_TIMEOUT_GRACE: Duration = Duration::from_millis(250);
/// A monitor that takes longer over one ending is replaced. A framework's two minutes of trying to send a message fit in.
const ENDING_TIMEOUT: Duration = Duration::from_secs(300);

impl ChildTask {
    /// Returns false if the line is no command that this process may give. It is then output for the log.
    pub(super) fn carry_out_command(&mut self, line: &[u8]) -> bool {
        let Some(command) = parse_command(line) else { return false };
        match (command, &self.context.monitor) {
            (Command::SetTimeout { seq, seconds, is_final }, _) => {
                self.set_timeout(seq, seconds, is_final)
            }
            (Command::ToMonitor(note), Some(monitor)) => {
                monitor.send(ChildRequest::Notify(Notice::FromChild(&note).encode()));
            }
            (_, None) => return false,
            _ if !self.role.is_monitor() => return false,
            (Command::Started {}, Some(monitor)) => monitor.note_start(self.sender.clone()),
            (Command::ToChildren(note), Some(monitor)) => monitor.tell_children(&note),
            (Command::Cancel(cancel), Some(monitor)) => {
                monitor.tell_worker(MonitorEvent::Cancel(cancel))
            }
            (Command::ListRunning { known }, Some(monitor)) => {
                self.stdin.push(&monitor.list_running(&known));
            }
        }
        true
    }

    fn set_timeout(&mut self, seq: u64, seconds: f64, is_final: bool) {
        let Some(call) = self.running.get_mut(&seq) else { return };
        let CallSubject::Job { stop, .. } = &call.subject else { return };
        // JSON has no NaN, so the number is now one that a duration can hold.
        let length = Duration::from_secs_f64(seconds.clamp(0.0, MAX_DELAY.as_secs_f64()));
        let ends = Instant::now() + length;
        call.own_timeout = Some(OwnTimeout { length, ends, is_final });
        self.next_timeout = Some(self.next_timeout.map_or(ends, |next| next.min(ends)));
        self.context.own_timeouts.lock().insert(seq, stop.clone());
    }

    /// A monitor may take the endings one by one, so only the oldest has a timeout, and is blamed if the monitor dies.
    pub(super) fn time_oldest_ending(&mut self) {
        let mut endings = self.running.values_mut().filter(|call| call.subject.is_ending());
        if let Some(oldest) = endings.next().filter(|call| call.own_timeout.is_none()) {
            let ends = Instant::now() + ENDING_TIMEOUT;
            oldest.own_timeout = Some(OwnTimeout { length: ENDING_TIMEOUT, ends, is_final: false });
            self.next_timeout = Some(self.next_timeout.map_or(ends, |next| next.min(ends)));
        }
    }

    pub(super) fn enforce_own_timeouts(&mut self) {
        let (now, mut has_timed_out) = (Instant::now(), false);
        self.next_timeout = None;
        for call in self.running.values_mut().filter(|call| call.stop_cause.is_none()) {
            match call.own_timeout {
                Some(timeout) if timeout.ends <= now => {
                    call.stop_cause = Some(StopCause::TimedOut(timeout));
                    has_timed_out = true;
                }
                Some(OwnTimeout { ends, .. }) => {
                    self.next_timeout = Some(self.next_timeout.map_or(ends, |next| next.min(ends)));
                }
                None => {}
            }
        }
        if has_timed_out {
            self.stop_child(now + OWN_TIMEOUT_GRACE);
        }
    }
}
