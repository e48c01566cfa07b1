//! The command line. Data goes to standard output, and all else to standard error.

mod check;
mod enqueue;
mod init;
mod input;
mod lock;
mod output;
mod result;
mod run;
mod state;
mod trial;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::client::Client;
use crate::config::{Config, LogLevel};
use crate::error::{Error, ErrorKind};
use crate::handler::Handlers;
use crate::telemetry::logs;

const BAD_USAGE: u8 = 2;

/// Runs jobs from RabbitMQ under leased locks in Redis, and commits their state once.
#[derive(Parser)]
#[command(name = "leasehold", version)]
struct Arguments {
    /// The config file: TOML or YAML
    #[arg(
        long,
        short,
        global = true,
        env = "LEASEHOLD_CONFIG",
        default_value = "leasehold.toml",
        value_name = "FILE"
    )]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter config and handler
    Init(init::Arguments),
    /// Validate the config, with no network
    Check(check::Arguments),
    /// Run one job through its handler, with no RabbitMQ and no Redis
    Try(trial::Arguments),
    /// Run the daemon
    Run,
    #[command(flatten)]
    Remote(Remote),
}

/// The commands that act on a fleet through its servers.
#[derive(Subcommand)]
enum Remote {
    /// Publish one job, or one for each line of JSON on standard input
    Enqueue(enqueue::Arguments),
    /// Print the result of a job that is done
    Result(result::Arguments),
    /// Read, change and watch state
    #[command(subcommand)]
    State(state::Command),
    /// Use and inspect the locks
    #[command(subcommand)]
    Lock(lock::Command),
}

/// The whole `leasehold` command, with `handlers` for the jobs that have no `handler` in the config.
///
/// It reads the process's arguments, and starts its own logging and Tokio runtime.
pub fn main(handlers: Handlers) -> ExitCode {
    let Arguments { config, command } = Arguments::parse();
    crate::tls::install_provider();
    dispatch(command, &config, handlers).unwrap_or_else(|error| {
        output::note(format_args!("error: {error}"));
        if error.kind() == ErrorKind::Invalid { BAD_USAGE.into() } else { ExitCode::FAILURE }
    })
}

fn dispatch(
    command: Command,
    path: &std::path::Path,
    handlers: Handlers,
) -> Result<ExitCode, Error> {
    match command {
        Command::Init(arguments) => init::run(&arguments, path)?,
        Command::Check(arguments) => check::run(&arguments, path, &handlers)?,
        Command::Run => run::run(Config::load(path)?, handlers)?,
        Command::Try(arguments) => {
            return block_on(trial::run(arguments, Config::load(path)?, &handlers));
        }
        Command::Remote(command) => return block_on(remote(command, Config::load(path)?)),
    }
    Ok(ExitCode::SUCCESS)
}

async fn remote(command: Remote, config: Config) -> Result<ExitCode, Error> {
    logs::start(LogLevel::Error, config.log.format);
    let client = Client::new(config);
    let done = |()| ExitCode::SUCCESS;
    let ended = match command {
        Remote::Enqueue(arguments) => enqueue::run(arguments, &client).await.map(done),
        Remote::Result(arguments) => result::run(arguments, &client).await.map(done),
        Remote::State(command) => state::run(command, &client).await.map(done),
        Remote::Lock(command) => lock::run(command, &client).await,
    };
    client.close().await;
    ended
}

fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    run::block_on(1, work)
}
