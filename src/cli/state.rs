//! `leasehold state` reads, changes, watches and backs up the state of keys.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::value::RawValue;

use super::{backup, input, output};
use crate::client::Client;
use crate::config::Period;
use crate::error::Error;

/// `list` pads its keys to at most this many characters.
const MAX_KEY_WIDTH: usize = 60;
const KEYS_PER_READ: usize = 100;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print each key's value on a line, null where unset; all are read at one moment
    Get {
        #[arg(required = true)]
        keys: Vec<String>,
    },
    /// Set a key's value, under its write lock
    Set {
        key: String,
        #[arg(allow_negative_numbers = true)]
        json: String,
        /// Delete it after this long
        #[arg(long)]
        expiry: Option<Period>,
    },
    /// Delete keys' values together, under their write locks
    Delete {
        #[arg(required = true)]
        keys: Vec<String>,
    },
    /// List the keys that start with a prefix, with their values; this scans Redis
    List {
        #[arg(default_value = "")]
        prefix: String,
        /// Print JSON Lines
        #[arg(long)]
        json: bool,
    },
    /// Print a key's value, and then each new one
    Watch { key: String },
    /// Print a key's last changes as JSON Lines, newest first; a job keeps them with `history`
    History {
        key: String,
        /// Only so many
        #[arg(long, value_name = "COUNT")]
        limit: Option<u32>,
    },
    /// Print the keys that start with a prefix as JSON Lines, with their values and expiries
    Export {
        #[arg(default_value = "")]
        prefix: String,
        /// Also all records of the jobs that are done, by which duplicates are known
        #[arg(long)]
        records: bool,
    },
    /// Write what `export` has printed, under the keys' write locks; safe to run again
    Import {
        /// By default, standard input
        file: Option<PathBuf>,
        /// Replace the values that differ; without it they stay, and the command fails
        #[arg(long)]
        overwrite: bool,
    },
    /// Take Redis's data as it is for right after it has lost some, so that jobs with keys go on
    AcceptLoss,
}

pub(super) async fn run(command: Command, client: &Client) -> Result<(), Error> {
    // Every command warns if Redis has lost data, except the two that can end the loss.
    if !matches!(command, Command::Import { .. } | Command::AcceptLoss)
        && let Some(loss) = client.store().await?.loss()
    {
        output::note(format_args!("{loss}."));
    }
    match command {
        Command::AcceptLoss => {
            let in_any_epoch = None;
            let was_known = client.store().await?.accept_loss(in_any_epoch).await?;
            output::note(if was_known {
                "The loss is accepted. Jobs go on with the data that Redis has now."
            } else {
                "No replica has found a loss. Replicas will take the data that Redis has now for right."
            });
            Ok(())
        }
        Command::Get { keys } => {
            let values = client.store().await?.read_state(&keys).await?;
            values.iter().try_for_each(|value| output::json_line(value.get()))
        }
        Command::Set { expiry: Some(expiry), .. } if expiry.is_zero() => {
            Err(Error::invalid("--expiry must be at least 1ms"))
        }
        Command::Set { key, json, expiry } => {
            let value = input::json(json.as_bytes(), "the value")?;
            client.write_state([(key, value)].into(), expiry.map(|expiry| *expiry)).await
        }
        Command::Delete { keys } => {
            let nulls = keys.into_iter().map(|key| (key, RawValue::NULL.to_owned()));
            client.write_state(nulls.collect(), None).await
        }
        Command::List { prefix, json } => list(client, &prefix, json).await,
        Command::History { key, limit } => {
            let changes = client.store().await?.history(&key, limit.unwrap_or(u32::MAX)).await?;
            if changes.is_empty() {
                output::note(format_args!(
                    "{key:?} has no history; a job keeps one with `history = 100`."
                ));
            }
            changes.iter().try_for_each(output::json)
        }
        Command::Export { prefix, records } => backup::export(client, &prefix, records).await,
        Command::Import { file, overwrite } => {
            backup::import(client, file.as_deref(), overwrite).await
        }
        Command::Watch { key } => {
            let mut watch = client.store().await?.watch_state(&key);
            loop {
                output::json_line(watch.next().await?.get())?;
            }
        }
    }
}

async fn list(client: &Client, prefix: &str, json: bool) -> Result<(), Error> {
    #[derive(Serialize)]
    struct KeyValue<'a> {
        key: &'a str,
        value: &'a RawValue,
    }

    let store = client.store().await?;
    let keys = Vec::from_iter(store.list_state_keys(prefix).await?);
    let longest = keys.iter().map(|key| key.chars().count()).max().unwrap_or_default();
    let width = longest.min(MAX_KEY_WIDTH);
    for keys in keys.chunks(KEYS_PER_READ) {
        for (key, value) in keys.iter().zip(store.read_state(keys).await?) {
            if json {
                output::json(&KeyValue { key, value: &value })?;
            } else {
                output::json_line(&format!("{:width$}  {value}", output::printable(key)))?;
            }
        }
    }
    Ok(())
}
