//! `leasehold lock` lists the locks, or runs a program while holding some.

mod list;
mod run;

use std::process::ExitCode;

use crate::client::Client;
use crate::error::Error;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Run a command while holding keys, and exit with its code; 75 if they were not got, or lost
    Run(run::Arguments),
    /// Show who holds each lock and who waits for it, most contended first
    List(list::Arguments),
}

pub(super) async fn run(command: Command, client: &Client) -> Result<ExitCode, Error> {
    match command {
        Command::Run(arguments) => run::run(arguments, client).await,
        Command::List(arguments) => list::run(arguments, client).await.map(|()| ExitCode::SUCCESS),
    }
}
