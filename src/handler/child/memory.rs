//! Reads how much memory a child has.

use nix::unistd::{SysconfVar, sysconf};

/// The bytes that a process has resident, without those of its own children. Only Linux tells.
pub(in crate::handler) fn resident_memory(pid: i32) -> Option<usize> {
    let counts = std::fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let pages: usize = counts.split(' ').nth(1)?.parse().ok()?;
    let page_size = usize::try_from(sysconf(SysconfVar::PAGE_SIZE).ok()??).ok()?;
    Some(pages.saturating_mul(page_size))
}
