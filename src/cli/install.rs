//! `leasehold install`, which stands in for `cp` in an image that has no other program.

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
    fs::create_dir_all(&arguments.folder).and_then(|()| replace(&target, &program)).map_err(
        |cause| {
            Error::other(format!(
                "cannot write {}: {cause}; name a folder that this user may write to",
                target.display()
            ))
        },
    )?;
    output::line(output::printable(&target.to_string_lossy()))
}

/// A program that runs cannot be written to, and half of one must never be started.
fn replace(target: &Path, program: &Path) -> io::Result<()> {
    let draft = target.with_extension(random_id());
    fs::copy(program, &draft)
        // The container that runs it may have another user.
        .and_then(|_| fs::set_permissions(&draft, Permissions::from_mode(0o755)))
        .and_then(|()| fs::rename(&draft, target))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
