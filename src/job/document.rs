//! The job document: all that a handler is told about one run.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::value::RawValue;

use super::Message;

/// A job's keys. Each list is sorted, and no key stands twice in the two.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Keys {
    write: Vec<String>,
    read: Vec<String>,
}

impl Keys {
    /// Equal keys count once, as a write if any is.
    pub fn new(mut write: Vec<String>, mut read: Vec<String>) -> Self {
        for keys in [&mut write, &mut read] {
            keys.sort_unstable();
            keys.dedup();
        }
        read.retain(|key| write.binary_search(key).is_err());
        Self { write, read }
    }

    pub fn write(&self) -> &[String] {
        &self.write
    }

    pub fn read(&self) -> &[String] {
        &self.read
    }

    /// The write keys, then the read keys.
    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.write.iter().chain(&self.read)
    }

    pub fn len(&self) -> usize {
        self.write.len() + self.read.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn writes(&self, key: &str) -> bool {
        self.write.binary_search_by(|held| held.as_str().cmp(key)).is_ok()
    }
}

#[derive(Debug)]
pub(crate) struct Document {
    pub job: Arc<str>,
    pub id: Arc<str>,
    /// Counts from 1.
    pub attempt: u32,
    /// `None` for a job with no keys.
    pub fence: Option<u64>,
    pub message: Arc<Message>,
    pub keys: Arc<Keys>,
    /// A value for each of `keys`, in its order; JSON null where unset.
    pub state: Vec<Box<RawValue>>,
    /// When the job's timeout ends.
    pub deadline: SystemTime,
    pub traceparent: Option<String>,
}
