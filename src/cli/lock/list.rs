//! `leasehold lock list`.

use crate::cli::{output, table};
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
    /// Print JSON Lines, a lock on each
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    let locks = client.locks(&arguments.prefix).await?;
    if arguments.json {
        return locks.iter().try_for_each(output::json);
    }
    if locks.is_empty() {
        output::note("No such lock is held or waited for.");
        return Ok(());
    }
    let replicas = client.store().await?.reports().await?;
    let rows = locks.iter().flat_map(|lock| {
        let holders = rows(lock, "holds", &lock.holders, &replicas);
        holders.chain(rows(lock, "waits", &lock.waiters, &replicas))
    });
    table::print(["KEY", "STATE", "MODE", "JOB", "ID", "AGE", "REPLICA"], rows)
}

fn rows(
    lock: &ListedLock,
    state: &str,
    parties: &[Party],
    replicas: &[Report],
) -> impl Iterator<Item = [String; 7]> {
    let key = match lock.kind {
        LockKind::Key => lock.key.clone(),
        LockKind::Limit => format!("(limit) {}", lock.key),
        LockKind::Id => format!("(id) {}", lock.key),
    };
    let rest = (parties.len() > SHOWN).then(|| {
        let more = format!("… and {} more", parties.len() - SHOWN);
        [&key, state, "", &more, "", "", ""].map(str::to_owned)
    });
    let shown = parties.iter().take(SHOWN).map(move |party| {
        let replica = replicas.iter().find(|replica| replica.id == party.session);
        let (replica, age) = (replica.map_or("-".into(), Report::name), table::age(party.age_ms));
        [&key, state, party.mode, &party.job, &party.id, &age, &replica].map(str::to_owned)
    });
    shown.chain(rest)
}
