//! Has the kernel kill a process group when the daemon dies, however it dies.
//!
//! A pipe can be told to signal a process group when its other end closes, and Linux lets that
//! signal be KILL. The daemon holds both ends of such a pipe, so whichever end its death closes
//! first sets off the other. Unlike `PR_SET_PDEATHSIG` this also kills grandchildren, is not tied
//! to a thread, and runs no code between fork and exec, which would rule out the much faster
//! `posix_spawn`.

use std::io;
use std::os::fd::OwnedFd;

use nix::unistd::Pid;

/// The two ends of the pipe. Dropping them kills the process group too. The kernel remembers the
/// process group itself rather than its number, so a later one with the same number is safe.
pub(super) struct DeathSignal([OwnedFd; 2]);

impl DeathSignal {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self([reader.into(), writer.into()]))
    }

    #[cfg(target_os = "linux")]
    pub fn set_target(&self, group: Pid) -> io::Result<()> {
        use std::os::fd::AsRawFd;

        use nix::libc::{F_SETFL, F_SETOWN, O_ASYNC, SIGKILL, c_int, fcntl};

        // This is Linux's number for the command that chooses the signal.
        const F_SETSIG: c_int = 10;
        // A negative owner is a process group, and `O_ASYNC` turns the signal on.
        for end in &self.0 {
            for (command, argument) in
                [(F_SETOWN, -group.as_raw()), (F_SETSIG, SIGKILL), (F_SETFL, O_ASYNC)]
            {
                // SAFETY: the descriptor is open, and these commands take an integer and touch no
                // memory. nix has no wrapper for the first two.
                #[allow(unsafe_code)]
                nix::errno::Errno::result(unsafe { fcntl(end.as_raw_fd(), command, argument) })?;
            }
        }
        Ok(())
    }

    /// Does nothing. On systems other than Linux, the children of a killed daemon only see their
    /// pipes close.
    #[cfg(not(target_os = "linux"))]
    pub fn set_target(&self, _: Pid) -> io::Result<()> {
        let _ = &self.0;
        Ok(())
    }
}
