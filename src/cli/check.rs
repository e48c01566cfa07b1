//! `leasehold check` validates the config without using the network.

use std::iter::successors;
use std::path::Path;

use jiff::Timestamp;

use super::output;
use crate::config::Config;
use crate::daemon;
use crate::error::Error;
use crate::handler::Handlers;

/// How many of each schedule's next times are printed.
const TIMES_SHOWN: usize = 3;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print the effective config as JSON, with its secrets masked
    #[arg(long)]
    print: bool,
    /// Print the config's JSON Schema, for editors; no file is read
    #[arg(long, conflicts_with = "print")]
    schema: bool,
}

pub(super) fn run(arguments: &Arguments, path: &Path, handlers: &Handlers) -> Result<(), Error> {
    if arguments.schema {
        return output::line(Config::schema());
    }
    let config = Config::load(path)?;
    daemon::check_jobs(&config, handlers)?;
    for warning in config.warnings() {
        output::note(format_args!("warning: {warning}"));
    }
    if arguments.print {
        return output::line(serde_json::to_string_pretty(&config).map_err(Error::other)?);
    }
    print_schedules(&config)?;
    let redis = if config.redis.is_some() { "" } else { "; Redis is not needed" };
    output::line(format_args!(
        "{} is valid: {} job(s) on {} queue(s){redis}",
        path.display(),
        config.jobs.len(),
        config.queues.len()
    ))
}

fn print_schedules(config: &Config) -> Result<(), Error> {
    for (name, schedule) in &config.schedules {
        let first = schedule.next_after(Timestamp::now());
        let times =
            successors(first, |time| schedule.next_after(time.timestamp())).take(TIMES_SHOWN);
        let times: Vec<_> = times.map(|time| schedule.format_time(time.timestamp())).collect();
        let times = if times.is_empty() { "no later time".to_owned() } else { times.join(", ") };
        output::line(format_args!("schedule {name} runs {} next at {times}", schedule.job))?;
    }
    Ok(())
}
