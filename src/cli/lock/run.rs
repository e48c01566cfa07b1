//! `leasehold lock run` runs a program while holding keys, and stops it if the lease is lost.

use std::ffi::OsString;
use std::process::ExitCode;

use futures_util::StreamExt;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::cli::output;
use crate::client::{Client, Lock, LockGuard, this_process};
use crate::config::Period;
use crate::error::{Error, ErrorKind};
use crate::handler::{ProcessGroup, STOP_GRACE};

/// The exit code for a temporary failure: `EX_TEMPFAIL` in sysexits.h.
const EXIT_TRY_AGAIN: u8 = 75;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("keys").required(true).multiple(true)))]
pub(in crate::cli) struct Arguments {
    /// A key to hold alone; may be repeated
    #[arg(long, value_name = "KEY", group = "keys")]
    write: Vec<String>,
    /// A key to share with other readers; may be repeated
    #[arg(long, value_name = "KEY", group = "keys")]
    read: Vec<String>,
    /// Give up if the keys are not free in this time
    #[arg(long)]
    timeout: Option<Period>,
    /// Replaces the config's locks.lease
    #[arg(long)]
    lease: Option<Period>,
    /// The command; it finds its fencing token in LEASEHOLD_FENCE
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode, Error> {
    let Arguments { write, read, timeout, lease, command } = arguments;
    let [program, program_arguments @ ..] = command.as_slice() else {
        return Err(Error::invalid("name a command after --"));
    };
    let lock =
        client.lock().label(format!("(command) {} by {}", program.display(), this_process()));
    let lock = write.into_iter().fold(lock, Lock::write);
    let mut lock = read.into_iter().fold(lock, Lock::read);
    if let Some(timeout) = timeout {
        lock = lock.timeout(*timeout);
    }
    if let Some(lease) = lease {
        lock = lock.lease(*lease);
    }

    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(Error::other)?;
    let guard = tokio::select! {
        // A shell reports an end by a signal as 128 plus its number.
        Some(signal) = signals.next() => return Ok((128 + signal as u8).into()),
        granted = lock.acquire() => match granted {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(try_again(error)),
            granted => granted?,
        },
    };

    let mut command = Command::new(program);
    command.args(program_arguments).env("LEASEHOLD_FENCE", guard.fence().to_string());
    let result = match ProcessGroup::start(command) {
        Ok(group) => Ok(supervise(group, &guard, signals).await),
        Err(cause) => Err(Error::invalid(format!("cannot start {}: {cause}", program.display()))),
    };
    guard.release().await;
    result
}

fn try_again(why: impl std::fmt::Display) -> ExitCode {
    output::note(format_args!("error: {why}"));
    EXIT_TRY_AGAIN.into()
}

/// Waits for the command to exit. Meanwhile it forwards signals, and stops the command if the lease
/// is lost.
async fn supervise(mut group: ProcessGroup, guard: &LockGuard, mut signals: Signals) -> ExitCode {
    let id = group.id();
    let _foreground = ForegroundGuard::give_to(id);
    // Sending a time has the command get SIGTERM at once, and SIGKILL at that time.
    let (stop, stopping) = watch::channel(None);
    let mut exited = std::pin::pin!(group.wait(stopping));
    loop {
        tokio::select! {
            exit = &mut exited => return exit.shell_code().into(),
            Some(signal) = signals.next() => drop(killpg(id, Signal::try_from(signal).ok())),
            // This resolves once the lease is lost, with the time by which the command must end.
            deadline = guard.stop_deadline() => {
                stop.send_replace(Some(deadline.min(Instant::now() + STOP_GRACE)));
                exited.await;
                return try_again("the lease was lost, so the command was stopped");
            }
        }
    }
}

/// Keeps the command in the terminal's foreground until it is dropped. The command has a process
/// group of its own, and only the foreground group may read the terminal.
struct ForegroundGuard;

impl ForegroundGuard {
    /// Returns `None` if there is no terminal, or if this process is not in its foreground.
    fn give_to(group: Pid) -> Option<Self> {
        if tcgetpgrp(std::io::stdin()).ok()? != getpgrp() {
            return None;
        }
        tcsetpgrp(std::io::stdin(), group).ok()?;
        // The command may already have tried to read the terminal, and been stopped for that.
        let _ = killpg(group, Signal::SIGCONT);
        Some(Self)
    }
}

impl Drop for ForegroundGuard {
    fn drop(&mut self) {
        // Block SIGTTOU, which stops a background process that takes over the terminal.
        let _ = SigSet::from(Signal::SIGTTOU).thread_block();
        let _ = tcsetpgrp(std::io::stdin(), getpgrp());
    }
}
