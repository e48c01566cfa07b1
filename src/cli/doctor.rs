//! `leasehold doctor` runs the checks of [`crate::doctor`], and prints their findings.

use std::process::ExitCode;

use super::output::{self, printable};
use super::table::counted;
use crate::config::{Config, LogLevel, Period};
use crate::doctor::{self, Finding, Severity};
use crate::error::Error;
use crate::handler::Handlers;
use crate::telemetry::logs;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Without amqp.management_url: how long to watch for a policy that expires messages or queues
    #[arg(long, default_value = "15s", value_name = "DURATION")]
    wait: Period,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(
    arguments: Arguments,
    config: Config,
    handlers: &Handlers,
) -> Result<ExitCode, Error> {
    logs::start(LogLevel::Error, config.log.format);
    let findings = doctor::run_all_checks(&config, handlers, *arguments.wait).await;
    findings.iter().try_for_each(if arguments.json { output::json } else { print_text })?;
    let problems = findings.iter().filter(|finding| finding.severity == Severity::Problem).count();
    if problems == 0 {
        output::note("Found nothing that would lose or stall a job.");
        return Ok(ExitCode::SUCCESS);
    }
    output::note(format_args!("Found {}.", counted(problems as u64, "problem")));
    Ok(ExitCode::FAILURE)
}

fn print_text(Finding { severity, subject, what, fix, .. }: &Finding) -> Result<(), Error> {
    let severity = format!("{severity:?}").to_lowercase();
    output::line(printable(&format!("{severity:8} {subject}: {what}")))?;
    if let Some(fix) = fix {
        output::line(printable(&format!("{:8} fix: {fix}", "")))?;
    }
    output::line("")
}
