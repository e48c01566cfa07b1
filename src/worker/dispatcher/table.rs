//! A table of the dispatcher's, in which a look-up that finds nothing is an error.

use std::ops::{Deref, DerefMut};

use rustc_hash::FxHashMap;

/// Admission and the dispatcher disagree about what exists. Only a bug in leasehold can cause that.
#[derive(Debug, thiserror::Error)]
#[error("the dispatcher lacks a {0}")]
pub(super) struct MissingEntry(pub &'static str);

pub(super) struct Table<T> {
    /// What one entry is called in an error.
    noun: &'static str,
    entries: FxHashMap<u64, T>,
}

impl<T> Table<T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, entries: FxHashMap::default() }
    }

    pub fn get(&self, id: u64) -> Result<&T, MissingEntry> {
        self.entries.get(&id).ok_or(MissingEntry(self.noun))
    }

    pub fn get_mut(&mut self, id: u64) -> Result<&mut T, MissingEntry> {
        self.entries.get_mut(&id).ok_or(MissingEntry(self.noun))
    }

    pub fn remove(&mut self, id: u64) -> Result<T, MissingEntry> {
        self.entries.remove(&id).ok_or(MissingEntry(self.noun))
    }
}

impl<T> Deref for Table<T> {
    type Target = FxHashMap<u64, T>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}
