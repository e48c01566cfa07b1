//! `leasehold pause`, `resume` and `cancel` change the controls, which every replica follows.

use super::letters::progress_bar;
use super::output;
use super::table::counted;
use crate::client::{CancelRequest, Client, PauseOutcome};
use crate::error::{Error, ErrorKind};

#[derive(clap::Args)]
pub(super) struct PauseArguments {
    /// The work queue
    queue: String,
}

pub(super) async fn cancel(request: CancelRequest, client: &Client) -> Result<(), Error> {
    output::note(client.cancel_or_undo(&request, Some(&progress_bar())).await?.message);
    Ok(())
}

pub(super) async fn set_paused(
    PauseArguments { queue }: PauseArguments,
    paused: bool,
    client: &Client,
) -> Result<(), Error> {
    let PauseOutcome { changed, replicas, lagging } = client.set_paused(&queue, paused).await?;
    let state = match (paused, changed) {
        (true, true) => "is paused",
        (true, false) => "was already paused",
        (false, true) => "is resumed",
        (false, false) => "was not paused",
    };
    let all = counted(replicas as u64, "replica");
    if lagging > 0 {
        let error =
            format!("{queue:?} {state}, but {lagging} of {all} did not follow yet; see `status`");
        return Err(Error::new(ErrorKind::TimedOut, error));
    }
    output::note(match replicas {
        0 => format!("{queue:?} {state}; no replica is running."),
        _ => format!("{queue:?} {state} on {all}."),
    });
    Ok(())
}
