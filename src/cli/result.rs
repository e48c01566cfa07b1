//! `leasehold result` prints the result of a job that is done.

use serde_json::value::RawValue;

use super::output;
use crate::client::Client;
use crate::error::Error;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config
    job: String,
    /// Its id, as `enqueue` printed it
    #[arg(allow_hyphen_values = true)]
    id: String,
}

pub(super) async fn run(Arguments { job, id }: Arguments, client: &Client) -> Result<(), Error> {
    let result: Option<Box<RawValue>> = client.result(&job, &id).await?;
    let missing = || {
        Error::other(format!(
            "{job} {id:?} has no result: it is not done, or not remembered; see `status` and `dead list`"
        ))
    };
    output::json_line(result.ok_or_else(missing)?.get())
}
