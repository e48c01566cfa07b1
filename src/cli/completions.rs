//! `leasehold completions` prints a shell's completion script.

use clap_complete::Shell;

use super::output;
use crate::error::Error;

#[derive(clap::Args)]
pub(super) struct Arguments {
    shell: Shell,
}

pub(super) fn run(arguments: &Arguments, mut command: clap::Command) -> Result<(), Error> {
    // A program that is built on the library has a name of its own.
    let program = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let name = program.file_name().and_then(|name| name.to_str()).unwrap_or("leasehold");
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, name, &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end())
}
