//! `leasehold cancel` cancels a job by its id, or undoes a cancel.

use super::output;
use crate::client::Client;
use crate::error::Error;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config
    job: String,
    /// Its id, as `enqueue` and `status` print it
    #[arg(allow_hyphen_values = true)]
    id: String,
    /// Let jobs with this id run again; one that was already dropped does not come back
    #[arg(long)]
    undo: bool,
}

pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    let Arguments { job, id, undo } = arguments;
    let outcome =
        if undo { client.undo_cancel(&job, &id).await } else { client.cancel(&job, &id).await };
    output::note(outcome?.message);
    Ok(())
}
