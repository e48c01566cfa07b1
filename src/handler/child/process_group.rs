//! Runs a child in a Unix process group of its own, so that the child and all that it starts end
//! together. The child is the process group's *leader*.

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
use super::output::ChildOutput;
use crate::handler::stop::{self, StopSignal};

/// How long the processes that a child leaves behind have to end by themselves, as a `tee` of its
/// output does.
const LEFTOVER_GRACE: Duration = Duration::from_millis(100);
/// How long killed processes are waited for. They run no more code, but stay in the process group
/// until they are reaped, and a container's first process may never reap them.
const REAP_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A running child and its descendants. A terminal's Ctrl-C does not go to a separate process
/// group, so the daemon can let the child's job finish.
pub(crate) struct ProcessGroup {
    leader: Child,
    id: Pid,
    /// This has the kernel kill the process group if the daemon dies, or when it is dropped.
    _death_signal: DeathSignal,
}

/// How a process group's leader ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct ProcessExit {
    status: Option<ExitStatus>,
    /// Whether the leader was told to stop before it ended.
    pub stopped: bool,
}

impl ProcessGroup {
    /// Starts `command` with the streams that it was given.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let death_signal = DeathSignal::new()?;
        // The group 0 is a new one, with the child's own id.
        let leader = command.process_group(0).kill_on_drop(true).spawn()?;
        let id = leader.id().ok_or_else(|| io::Error::other("the child has no id"))?;
        let id = Pid::from_raw(id.cast_signed());
        death_signal.set_target(id)?;
        Ok(Self { leader, id, _death_signal: death_signal })
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    /// Starts `command` with its output piped to us. Lines on stdout are truncated at
    /// `longest_line`.
    pub(in crate::handler) fn spawn(
        mut command: Command,
        longest_line: usize,
    ) -> io::Result<(Self, ChildOutput)> {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group = Self::start(command)?;
        let pipes = group.leader.stdout.take().zip(group.leader.stderr.take());
        let (stdout, stderr) = pipes.ok_or_else(|| io::Error::other("the child has no pipes"))?;
        Ok((group, ChildOutput::new(stdout, stderr, longest_line)))
    }

    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.leader.stdin.take()
    }

    /// Waits until the leader ends or is stopped, and then until the whole process group has
    /// exited. A stop sends SIGTERM, and gives a time at which SIGKILL follows.
    pub async fn wait(&mut self, mut stop: StopSignal) -> ProcessExit {
        let stopped = tokio::select! {
            biased;
            _ = self.leader.wait() => false,
            _ = stop::requested(&mut stop) => true,
        };
        if stopped {
            self.signal(Signal::SIGTERM);
        }
        let all_exited = tokio::select! {
            biased;
            () = self.all_exited() => true,
            () = stop::force_is_due(&mut stop) => false,
            () = sleep(LEFTOVER_GRACE), if !stopped => false,
        };
        if !all_exited {
            self.kill().await;
        }
        ProcessExit { status: self.leader.wait().await.ok(), stopped }
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        // The leader may have left its group.
        let _ = self.leader.kill().await;
        let _ = timeout(REAP_TIMEOUT, self.all_exited()).await;
    }

    fn signal(&self, signal: Signal) {
        // `killpg` fails only if no process is left that we may signal.
        let _ = killpg(self.id, signal);
    }

    async fn all_exited(&mut self) {
        let _ = self.leader.wait().await;
        // With no signal, `killpg` only checks that the group still has a process.
        while killpg(self.id, None).is_ok() {
            // As a container's first process, the daemon inherits the orphans and must reap them.
            let reaped = waitpid(Pid::from_raw(-self.id.as_raw()), Some(WaitPidFlag::WNOHANG));
            if matches!(reaped, Err(_) | Ok(WaitStatus::StillAlive)) {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

impl ProcessExit {
    /// Returns the exit status as a shell reports it.
    pub fn shell_code(self) -> u8 {
        self.code().or_else(|| Some(128 + self.status?.signal()?)).unwrap_or(1) as u8
    }

    pub fn code(self) -> Option<i32> {
        self.status?.code()
    }
}

impl fmt::Display for ProcessExit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let signal = self.status.and_then(|status| Signal::try_from(status.signal()?).ok());
        match (self.code(), signal) {
            (Some(code), _) => write!(formatter, "exited with code {code}"),
            (None, Some(signal)) => write!(formatter, "was killed by {signal}"),
            (None, None) => formatter.write_str("ended"),
        }
    }
}
