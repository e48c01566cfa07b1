//! Reading state and records with their expiries, and putting records back.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Outputs, Store, StoreError};

#[derive(Clone, Copy)]
pub(crate) enum Kept {
    State,
    Records,
}

/// A key's state or a job's record, as it is stored.
pub(crate) struct Saved {
    pub name: String,
    pub text: Vec<u8>,
    pub expires: Option<SystemTime>,
}

impl Kept {
    pub(super) fn prefix(self) -> &'static str {
        match self {
            Self::State => "state:",
            Self::Records => "done:",
        }
    }
}

impl Saved {
    pub fn is_record(&self) -> bool {
        self.text.first().is_some_and(u8::is_ascii_digit)
            && Outputs::from_record(&self.text).is_ok()
    }
}

impl Store {
    /// Those of the names that exist, at one moment.
    pub async fn read_saved(&self, kept: Kept, names: &[String]) -> Result<Vec<Saved>, StoreError> {
        let mut read = redis::pipe();
        read.atomic();
        for key in names.iter().map(|name| self.key(format_args!("{}{name}", kept.prefix()))) {
            read.get(&key).cmd("PEXPIRETIME").arg(&key);
        }
        let found: Vec<(Option<Vec<u8>>, i64)> = self.query(&read).await?;
        let saved = names.iter().zip(found).filter_map(|(name, (text, expires))| {
            let expires =
                u64::try_from(expires).ok().map(|ms| UNIX_EPOCH + Duration::from_millis(ms));
            Some(Saved { name: name.clone(), text: text?, expires })
        });
        Ok(saved.collect())
    }

    /// Adds the records that are missing, and returns their number.
    pub async fn add_records(&self, records: &[Saved]) -> Result<usize, StoreError> {
        let mut write = redis::pipe();
        for Saved { name, text, expires } in records {
            write.cmd("SET").arg(self.key(format_args!("done:{name}"))).arg(text).arg("NX");
            if let Some(since) = expires.and_then(|time| time.duration_since(UNIX_EPOCH).ok()) {
                write.arg("PXAT").arg(since.as_millis() as u64);
            }
        }
        let added: Vec<Option<String>> = self.query(&write).await?;
        Ok(added.iter().flatten().count())
    }
}
