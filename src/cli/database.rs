//! `leasehold database` installs or upgrades leasehold's schema in a PostgreSQL database.

use std::path::Path;

use super::output;
use crate::config::Config;
use crate::database::{Database, DatabaseError, SCHEMA, SCHEMA_VERSION};
use crate::error::{Error, ErrorKind};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Install or upgrade the schema `leasehold`; where it is up to date, nothing changes
    Migrate {
        /// The NAME of a [databases.NAME] section
        #[arg(required_unless_present = "print")]
        name: Option<String>,
        /// Print the SQL instead, for your own migration tool; no config is read
        #[arg(long)]
        print: bool,
    },
}

pub(super) async fn run(command: Command, path: &Path) -> Result<(), Error> {
    let Command::Migrate { name: Some(name), print: false } = command else {
        return output::line(SCHEMA.trim_end());
    };
    let config = Config::load(path)?;
    let Some(settings) = config.databases.get(&name) else {
        let known = config.databases.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let known = if known.is_empty() { "none" } else { &known };
        return Err(Error::invalid(format!(
            "the config has no database named {name:?}; its databases are: {known}"
        )));
    };
    let is_new = Database::open(settings).migrate().await.map_err(|error| match error {
        DatabaseError::Unavailable(cause) => Error::new(
            ErrorKind::Unavailable,
            format!("cannot install or upgrade the schema in the database {name:?}: {cause}"),
        ),
        other => Error::other(other.describe(&name)),
    })?;
    let state = if is_new { "now has" } else { "already has" };
    output::note(format_args!(
        "The database {name:?} {state} version {SCHEMA_VERSION} of the schema."
    ));
    Ok(())
}
