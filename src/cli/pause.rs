//! `leasehold pause` and `leasehold resume` stop and restart a queue's jobs on every replica.

use super::output;
use super::table::counted;
use crate::client::{Client, PauseOutcome};
use crate::error::{Error, ErrorKind};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The work queue
    queue: String,
}

pub(super) async fn run(arguments: Arguments, paused: bool, client: &Client) -> Result<(), Error> {
    let queue = &arguments.queue;
    // `replicas` counts those that work on the queue, and `lagging` those of them that have not confirmed the
    // change.
    let PauseOutcome { changed, replicas, lagging } = client.set_paused(queue, paused).await?;
    let state = match (paused, changed) {
        (true, true) => "is paused",
        (true, false) => "was already paused",
        (false, true) => "is resumed",
        (false, false) => "was not paused",
    };
    if lagging > 0 {
        let late = format!("{lagging} of {}", counted(replicas as u64, "replica"));
        let error = format!("{queue:?} {state}, but {late} did not follow yet; see `status`");
        return Err(Error::new(ErrorKind::TimedOut, error));
    }
    output::note(match replicas {
        0 => format!("{queue:?} {state}; no replica is running."),
        _ => format!("{queue:?} {state} on {}.", counted(replicas as u64, "replica")),
    });
    Ok(())
}
