//! A child and all that it starts, which end together.

use std::fmt;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tokio::process::{Child, ChildStdin, Command};
use tokio::time::{sleep, timeout};

use super::death_signal::DeathSignal;
use super::output::Output;
use crate::handler::stop::{self, Stop};

/// How long what a child leaves behind has to end by itself, as a `tee` of its output does.
const LINGER: Duration = Duration::from_millis(100);
/// How long killed processes are waited for. They run no more code, but stay in the group until
/// they are reaped, and a container's first process may never do that.
const REAPING: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);

/// A process group of its own also keeps a terminal's Ctrl-C from the child, so that it is drained.
pub(crate) struct Group {
    leader: Child,
    id: Pid,
    _death_signal: DeathSignal,
}

/// How a group's first process ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Exit {
    status: Option<ExitStatus>,
    /// It was told to stop first.
    pub stopped: bool,
}

impl Group {
    /// Starts `command` with the streams that it was given.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let death_signal = DeathSignal::new()?;
        let leader = command.process_group(0).kill_on_drop(true).spawn()?;
        let id = leader.id().ok_or_else(|| io::Error::other("the child has no id"))?;
        let id = Pid::from_raw(id.cast_signed());
        death_signal.aim_at(id)?;
        Ok(Self { leader, id, _death_signal: death_signal })
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    /// Starts `command`. Its lines on stdout are cut at `longest_line`.
    pub(in crate::handler) fn spawn(
        mut command: Command,
        longest_line: usize,
    ) -> io::Result<(Self, Output)> {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group = Self::start(command)?;
        let pipes = group.leader.stdout.take().zip(group.leader.stderr.take());
        let (stdout, stderr) = pipes.ok_or_else(|| io::Error::other("the child has no pipes"))?;
        Ok((group, Output::new(stdout, stderr, longest_line)))
    }

    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.leader.stdin.take()
    }

    /// Waits until the leader ends or is stopped, and then until the whole group is gone.
    pub async fn wait(&mut self, mut stop: Stop) -> Exit {
        let stopped = tokio::select! {
            biased;
            _ = self.leader.wait() => false,
            _ = stop::asked(&mut stop) => true,
        };
        if stopped {
            self.signal(Signal::SIGTERM);
        }
        let emptied = tokio::select! {
            biased;
            () = self.emptied() => true,
            () = stop::forced(&mut stop) => false,
            () = sleep(LINGER), if !stopped => false,
        };
        if !emptied {
            self.kill().await;
        }
        Exit { status: self.leader.wait().await.ok(), stopped }
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        // The leader may have left its group.
        let _ = self.leader.kill().await;
        let _ = timeout(REAPING, self.emptied()).await;
    }

    fn signal(&self, signal: Signal) {
        // This fails only if nobody is left that may be signalled.
        let _ = killpg(self.id, signal);
    }

    async fn emptied(&mut self) {
        let _ = self.leader.wait().await;
        while killpg(self.id, None).is_ok() {
            // As a container's first process, the daemon inherits the orphans and must reap them.
            let reaped = waitpid(Pid::from_raw(-self.id.as_raw()), Some(WaitPidFlag::WNOHANG));
            if matches!(reaped, Err(_) | Ok(WaitStatus::StillAlive)) {
                sleep(POLL).await;
            }
        }
    }
}

impl Exit {
    /// The status as a shell reports it.
    pub fn shell_code(self) -> u8 {
        self.code().or_else(|| Some(128 + self.status?.signal()?)).unwrap_or(1) as u8
    }

    pub fn code(self) -> Option<i32> {
        self.status?.code()
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signal = self.status.and_then(|status| Signal::try_from(status.signal()?).ok());
        match (self.code(), signal) {
            (Some(code), _) => write!(formatter, "exited with code {code}"),
            (None, Some(signal)) => write!(formatter, "was killed by {signal}"),
            (None, None) => formatter.write_str("ended"),
        }
    }
}
