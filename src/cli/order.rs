//! `leasehold order` shows why keys of an ordered queue make no progress, and unblocks them.

use super::output;
use super::table::{self, age, counted};
use crate::client::Client;
use crate::error::Error;
use crate::store::FirstPlace;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the keys on which jobs wait, or with a key the jobs that it waits for, down to the root
    List {
        queue: String,
        #[arg(allow_hyphen_values = true)]
        key: Option<String>,
        /// Print JSON Lines, a key on each
        #[arg(long)]
        json: bool,
    },
    /// Let the jobs behind a key's first job pass it; that job stays where it is, and may still run
    Skip {
        queue: String,
        #[arg(allow_hyphen_values = true)]
        key: String,
    },
}

pub(super) async fn run(command: Command, client: &Client) -> Result<(), Error> {
    match command {
        Command::List { queue, key, json } => {
            let places = match &key {
                Some(key) => client.require_places(&queue).await?.explain(key).await?,
                None => client.order_status(&queue).await?.keys,
            };
            if json {
                return places.iter().try_for_each(output::json);
            }
            if places.is_empty() {
                output::note("No job waits for its turn there.");
                return Ok(());
            }
            table::print(HEADER, places.iter().map(|first| row(&queue, first)))
        }
        Command::Skip { queue, key } => {
            let only_label = None;
            let FirstPlace { job, id, state, behind, .. } =
                client.skip(&queue, &key, only_label).await?;
            let behind = counted(behind, "job");
            output::note(format_args!(
                "Skipped {job} {id:?}, which was {state} with {behind} behind it."
            ));
            Ok(())
        }
    }
}

pub(super) const HEADER: [&str; 7] = ["QUEUE", "KEY", "STATE", "JOB", "ID", "AGE", "BEHIND"];

pub(super) fn row(queue: &str, first: &FirstPlace) -> [String; 7] {
    let FirstPlace { key, job, id, state, age_ms, behind } = first;
    // The age counts from a job's turn or its death, and a job that waits for another key has had neither.
    let age = if state == "waiting" { "-".to_owned() } else { age(*age_ms) };
    [queue, key, state, job, id, &age, &behind.to_string()].map(str::to_owned)
}
