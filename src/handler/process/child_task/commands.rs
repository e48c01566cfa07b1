//! Carries out the commands of a child or a monitor.

use super::ChildTask;
use crate::handler::process::context::ProcessRole;
use crate::handler::process::monitor::MonitorEvent;
use crate::handler::process::request::ChildRequest;
use crate::handler::protocol::{
    JobNotice, MonitorNotice, NoticeKind, ProcessCommand, parse_command,
};

/// The notices about its jobs that a child has asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct WantedNotices {
    pub drain: bool,
    pub stop: bool,
}

impl ChildTask {
    /// Returns false if the line is no command that this process may give. It is then output for the log.
    pub(super) fn carry_out_command(&mut self, line: &[u8]) -> bool {
        let Some(command) = parse_command(line) else { return false };
        match (command, &self.context.monitor) {
            (ProcessCommand::Notices(kinds), _) => {
                let [drain, stop] =
                    [NoticeKind::Drain, NoticeKind::Stop].map(|it| kinds.contains(&it));
                self.wanted_notices = WantedNotices { drain, stop };
                // A monitor may read nothing until it has started.
                self.exits_by_itself |= !self.role.is_monitor();
            }
            (ProcessCommand::SetTimeout { seq, seconds, is_final }, _) => {
                self.set_timeout(seq, seconds, is_final)
            }
            (ProcessCommand::ToMonitor(note), Some(monitor)) => {
                monitor.send(ChildRequest::Notify(MonitorNotice::FromChild(&note).encode()));
            }
            (_, None) => return false,
            _ if !self.role.is_monitor() => return false,
            (ProcessCommand::Started { may_separate }, Some(monitor)) => {
                self.may_separate = may_separate && self.role == ProcessRole::Both;
                self.exits_by_itself = true;
                monitor.note_start(self.sender.clone());
            }
            (ProcessCommand::ToChildren(note), Some(monitor)) => monitor.tell_children(&note),
            (ProcessCommand::Cancel(cancel), Some(monitor)) => {
                monitor.tell_worker(MonitorEvent::Cancel(cancel))
            }
            (ProcessCommand::ListRunning { known }, Some(monitor)) => {
                self.stdin.push(&monitor.list_running(&known));
            }
        }
        true
    }

    /// Tells the child, for each job that it has now, that the replica drains.
    pub(super) fn send_drain_notices(&mut self) {
        self.has_told_of_drain = true;
        for (&seq, _) in self.running.iter().filter(|(_, call)| !call.subject.is_ending()) {
            self.stdin.push(&JobNotice::drain(seq).encode());
        }
    }
}
