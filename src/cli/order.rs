//! `leasehold order` shows why keys of an ordered queue make no progress, and unblocks them.

use super::output;
use super::table::{self, age, counted};
use crate::client::Client;
use crate::error::Error;
use crate::store::FirstPlace;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    // Given a key, this lists its first job, then the first job of another key on which that one waits, and so on.
    // The root is the end of that chain, a job that waits for no other.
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
            let heads = match &key {
                Some(key) => client.explain_key(&queue, key).await?,
                None => client.order_status(&queue).await?.keys,
            };
            if json {
                return heads.iter().try_for_each(output::json);
            }
            if heads.is_empty() {
                output::note("No job waits for its turn there.");
                return Ok(());
            }
            print_heads(heads.iter().map(|head| (queue.as_str(), head)))
        }
        Command::Skip { queue, key } => {
            // With `None`, whichever job is first on the key is skipped.
            let FirstPlace { job, id, state, behind, .. } = client.skip(&queue, &key, None).await?;
            let behind = counted(behind, "job");
            output::note(format_args!(
                "Skipped {job} {id:?}, which was {state} with {behind} behind it."
            ));
            Ok(())
        }
    }
}

/// Prints a table of heads, each with its queue. A head is the job that is first on a key.
pub(super) fn print_heads<'a>(
    heads: impl Iterator<Item = (&'a str, &'a FirstPlace)>,
) -> Result<(), Error> {
    let rows = heads.map(|(queue, FirstPlace { key, job, id, state, age_ms, behind })| {
        // The age counts from a job's turn or its death, and a job that waits for another key has had neither.
        let age = if state == "waiting" { "-".to_owned() } else { age(*age_ms) };
        [queue, key, state, job, id, &age, &behind.to_string()].map(str::to_owned)
    });
    table::print(["QUEUE", "KEY", "STATE", "JOB", "ID", "AGE", "BEHIND"], rows)
}
