//! `leasehold lock list`.

use crate::cli::{order, output, table};
use crate::client::Client;
use crate::error::Error;
use crate::store::{ListedLock, LockKind, Party, Report};

/// Holders of one lock, and waiters, that are shown without `--json`.
const SHOWN: usize = 10;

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
    let (locks, most) = match arguments.all {
        true => (client.whole_line(&arguments.prefix).await?, usize::MAX),
        false => (client.locks(&arguments.prefix).await?, SHOWN),
    };
    if arguments.json {
        return locks.iter().try_for_each(output::json);
    }
    let halted = client.halted_keys(&arguments.prefix).await?;
    if !halted.is_empty() {
        order::print(halted.iter().map(|(queue, head)| (*queue, head)))?;
        output::line("")?;
    }
    if locks.is_empty() {
        output::note("No such lock is held or waited for.");
        return Ok(());
    }
    let replicas = client.store().await?.reports().await?;
    let rows = locks.iter().flat_map(|lock| {
        let holders =
            rows(lock, "holds", first(&lock.holders, most), lock.holders.len(), &replicas);
        holders.chain(rows(lock, "waits", first(&lock.waiters, most), lock.awaited_by, &replicas))
    });
    table::print(["KEY", "STATE", "MODE", "JOB", "ID", "AGE", "REPLICA"], rows)
}

fn first(parties: &[Party], most: usize) -> &[Party] {
    &parties[..parties.len().min(most)]
}

fn rows(
    lock: &ListedLock,
    state: &str,
    parties: &[Party],
    count: usize,
    replicas: &[Report],
) -> impl Iterator<Item = [String; 7]> {
    let key = match lock.kind {
        LockKind::Key => lock.key.clone(),
        LockKind::Limit => format!("(limit) {}", lock.key),
        LockKind::Id => format!("(id) {}", lock.key),
    };
    let unshown = count - parties.len();
    let rest = (unshown > 0).then(|| {
        let more = format!("… and {unshown} more");
        [&key, state, "", &more, "", "", ""].map(str::to_owned)
    });
    let shown = parties.iter().map(move |party| {
        let replica = replicas.iter().find(|replica| replica.id == party.session);
        let (replica, age) = (replica.map_or("-".into(), Report::name), table::age(party.age_ms));
        [&key, state, party.mode, &party.job, &party.id, &age, &replica].map(str::to_owned)
    });
    shown.chain(rest)
}
