//! `leasehold cancel`.

use super::output;
use crate::client::Client;
use crate::error::Error;
use crate::store::CANCEL_LIFE;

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
    let days = CANCEL_LIFE.as_secs() / (24 * 3600);
    output::note(match (undo, client.set_cancelled(&job, &id, !undo).await?) {
        (false, _) => format!(
            "{job} {id:?} is cancelled: it is stopped if it runs, and for {days} days it is \
             dropped when it arrives."
        ),
        (true, true) => format!("{job} {id:?} may run again."),
        (true, false) => format!("{job} {id:?} was not cancelled."),
    });
    Ok(())
}
