//! Parses the command line, and runs the command that it names. Each kind of command has a file here.
//! Commands write data to standard output, and everything else to standard error.

mod backup;
mod check;
mod completions;
mod controls;
mod database;
mod doctor;
mod enqueue;
mod examples;
mod init;
mod input;
mod install;
mod job;
mod letters;
mod lock;
mod order;
mod output;
mod result;
mod run;
mod runtime;
mod state;
mod status;
mod table;
mod trial;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::client::{CancelRequest, Client};
use crate::config::{Config, LogLevel};
use crate::error::{Error, ErrorKind};
use crate::handler::Handlers;
use crate::telemetry::logs;
use runtime::block_on;

const EXIT_BAD_USAGE: u8 = 2;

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
    /// Check the servers and the handlers for whatever would lose or stall a job
    Doctor(doctor::Arguments),
    /// Run one job through its handler, with no RabbitMQ and no Redis
    Try(trial::Arguments),
    /// Run the daemon
    Run,
    /// Prepare a PostgreSQL database for jobs that commit in it
    #[command(subcommand)]
    Database(database::Command),
    #[command(flatten)]
    FleetCommand(FleetCommand),
    /// Copy this program into a folder, as an init container does for another image
    Install(install::Arguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

/// The commands that act on a fleet through its servers.
#[derive(Subcommand)]
enum FleetCommand {
    /// Publish one job, or one for each line of JSON on standard input
    Enqueue(enqueue::Arguments),
    /// Print the result of a job that is done
    Result(result::Arguments),
    /// Say where a job is: running, waiting, delayed, dead, done or cancelled
    Job(job::Arguments),
    /// Read, change, watch and back up state
    #[command(subcommand)]
    State(state::Command),
    /// Use and inspect the locks
    #[command(subcommand)]
    Lock(lock::Command),
    /// Show the queues, the replicas and the running jobs
    Status(status::Arguments),
    /// Stop every replica from starting a queue's jobs, until `resume`; running jobs finish
    Pause(controls::PauseArguments),
    /// Start a paused queue's jobs again
    Resume(controls::PauseArguments),
    /// Stop a job if it runs, or drop it when it arrives; it commits nothing
    Cancel(CancelRequest),
    /// Count, list, replay and purge dead letters
    #[command(subcommand)]
    Dead(letters::DeadCommand),
    /// Count and list delayed jobs, and run them now
    #[command(subcommand)]
    Delayed(letters::DelayedCommand),
    /// See why keys of an ordered queue stand still, and free them
    #[command(subcommand)]
    Order(order::Command),
}

fn command_with_examples() -> clap::Command {
    examples::attach(Arguments::command())
}

/// The whole `leasehold` command, with `handlers` for the jobs that have no `handler` in the config.
///
/// It reads the process's arguments, and starts its own logging and Tokio runtime.
pub fn main(handlers: Handlers) -> ExitCode {
    let Arguments { config, command } =
        Arguments::from_arg_matches(&command_with_examples().get_matches())
            .unwrap_or_else(|error| error.exit());
    crate::tls::install_provider();
    dispatch(command, &config, handlers).unwrap_or_else(|error| {
        output::note(format_args!("error: {error}"));
        if error.kind() == ErrorKind::Invalid { EXIT_BAD_USAGE.into() } else { ExitCode::FAILURE }
    })
}

fn dispatch(command: Command, path: &Path, handlers: Handlers) -> Result<ExitCode, Error> {
    match command {
        Command::Init(arguments) => init::run(&arguments, path)?,
        Command::Check(arguments) => check::run(&arguments, path, &handlers)?,
        Command::Install(arguments) => install::run(&arguments)?,
        Command::Completions(arguments) => completions::run(&arguments, command_with_examples())?,
        Command::Run => run::run(Config::load(path)?, handlers)?,
        Command::Database(command) => block_on(database::run(command, path))?,
        Command::Doctor(arguments) => {
            return block_on(doctor::run(arguments, Config::load(path)?, &handlers));
        }
        Command::Try(arguments) => {
            return block_on(trial::run(arguments, Config::load(path)?, &handlers));
        }
        Command::FleetCommand(command) => {
            let config = Config::load(path)?;
            logs::start(LogLevel::Error, config.log.format);
            return block_on(async {
                let client = Client::new(config);
                let result = run_fleet_command(command, &client).await;
                client.close().await;
                result
            });
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn run_fleet_command(command: FleetCommand, client: &Client) -> Result<ExitCode, Error> {
    match command {
        FleetCommand::Enqueue(arguments) => enqueue::run(arguments, client).await?,
        FleetCommand::Result(arguments) => result::run(arguments, client).await?,
        FleetCommand::Job(arguments) => job::run(arguments, client).await?,
        FleetCommand::State(command) => state::run(command, client).await?,
        FleetCommand::Lock(command) => return lock::run(command, client).await,
        FleetCommand::Status(arguments) => status::run(arguments, client).await?,
        FleetCommand::Pause(arguments) => controls::set_paused(arguments, true, client).await?,
        FleetCommand::Resume(arguments) => controls::set_paused(arguments, false, client).await?,
        FleetCommand::Cancel(request) => controls::cancel(request, client).await?,
        FleetCommand::Dead(command) => letters::dead(command, client).await?,
        FleetCommand::Delayed(command) => letters::delayed(command, client).await?,
        FleetCommand::Order(command) => order::run(command, client).await?,
    }
    Ok(ExitCode::SUCCESS)
}
