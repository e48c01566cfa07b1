//! `leasehold lock list` shows who holds each lock and who waits for it.

use crate::cli::{order, output, table};
use crate::client::Client;
use crate::error::Error;
use crate::store::{ListedRequest, LockKind, Report};

/// The table shows at most this many holders of a lock, and this many waiters, unless `--all` is given.
const MAX_SHOWN: usize = 10;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Only the keys that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
    /// Take PREFIX as one whole key, and name every job that waits for it
    #[arg(long)]
    all: bool,
    /// Print JSON Lines, a lock on each
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    let (locks, max_shown) = match arguments.all {
        true => (client.lock_with_all_waiters(&arguments.prefix).await?, usize::MAX),
        false => (client.locks(&arguments.prefix).await?, MAX_SHOWN),
    };
    if arguments.json {
        return locks.iter().try_for_each(output::json);
    }
    // A halt stops a key's jobs with no lock, so halted keys are shown too.
    let halted = client.halted_keys(&arguments.prefix).await?;
    if !halted.is_empty() {
        table::print(order::HEADER, halted.iter().map(|(queue, first)| order::row(queue, first)))?;
        output::line("")?;
    }
    if locks.is_empty() {
        output::note("No such lock is held or waited for.");
        return Ok(());
    }
    let replicas = client.store().await?.reports().await?;
    let mut rows = Vec::new();
    for lock in &locks {
        let key = match lock.kind {
            LockKind::Key => lock.key.clone(),
            LockKind::Limit => format!("(limit) {}", lock.key),
            LockKind::Id => format!("(id) {}", lock.key),
        };
        let holders = ("holds", &lock.holders, lock.holders.len());
        let waiters = ("waits", &lock.waiters, lock.awaited_by);
        for (state, requests, total) in [holders, waiters] {
            let shown = &requests[..requests.len().min(max_shown)];
            for ListedRequest { mode, job, id, age_ms, session, .. } in shown {
                let replica = replicas.iter().find(|replica| replica.id == *session);
                let replica = replica.map_or("-".into(), Report::name);
                let age = table::age(*age_ms);
                rows.push([&key, state, mode, job, id, &age, &replica].map(str::to_owned));
            }
            if total > shown.len() {
                let more = format!("… and {} more", total - shown.len());
                rows.push([&key, state, "", &more, "", "", ""].map(str::to_owned));
            }
        }
    }
    table::print(["KEY", "STATE", "MODE", "JOB", "ID", "AGE", "REPLICA"], rows)
}
