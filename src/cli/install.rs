//! `leasehold install` copies this program into a folder. A Kubernetes init container runs it, so that a container of
//! the user's own image can run leasehold from a shared volume. It needs no shell or `cp` in either image.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::output;
use crate::error::Error;
use crate::job::random_id;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where the file `leasehold` is written; the folder is made if it is missing
    folder: PathBuf,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Error> {
    let program = std::env::current_exe().map_err(|cause| {
        Error::other(format!("cannot find this program's file: {cause}; is /proc mounted?"))
    })?;
    let target = arguments.folder.join("leasehold");
    let copied = fs::create_dir_all(&arguments.folder).and_then(|()| replace(&target, &program));
    copied.map_err(|cause| {
        let advice = "name a folder that this user may write to";
        Error::other(format!("cannot write {}: {cause}; {advice}", target.display()))
    })?;
    output::line(output::printable(&target.to_string_lossy()))
}

/// Copies to a temporary name and then renames, because a running program cannot be written to, and
/// a half-written one must never be started.
fn replace(target: &Path, program: &Path) -> io::Result<()> {
    let temporary = target.with_extension(random_id());
    fs::copy(program, &temporary)
        // The container that runs the copy may have another user.
        .and_then(|_| fs::set_permissions(&temporary, Permissions::from_mode(0o755)))
        .and_then(|()| fs::rename(&temporary, target))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}
