//! What one reading has found: letters in their order, and counted by job, reason and error.
//!
//! The order is known only at the end. So what is to be shown of each letter waits in a file with no
//! name, and memory does not grow with the bodies.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::SystemTime;

use serde::Serialize;
use tempfile::SpooledTempFile;

use super::selection::Filter;
use super::{Observer, Pass, Selection};
use crate::broker::{Among, Letter, shorten};
use crate::client::Client;
use crate::config::parse_time;
use crate::error::Error;
use crate::job::digest;

/// A listing with no more text than this needs no file.
const TEXT_IN_MEMORY: usize = 4 << 20;
/// Of a group's error; there can be a group for every letter.
const ERROR_SHOWN: usize = 400;

/// Makes the text that is kept for a letter.
pub(crate) type Render<'a> = &'a mut (dyn FnMut(&Letter) -> String + Send);

/// The letters with one job, reason and error.
#[derive(Serialize)]
pub(crate) struct Group {
    /// Its number in the listing.
    #[serde(skip)]
    pub number: usize,
    pub count: u64,
    pub job: Option<String>,
    pub reason: String,
    pub error: String,
    /// The times of its first and its last letter.
    pub first: Option<String>,
    pub last: Option<String>,
}

pub(crate) struct Entry {
    pub letter: String,
    pub group: usize,
    time: Option<SystemTime>,
    pub has_exact_id: bool,
    /// Where its text begins, and its length.
    text: (u64, usize),
}

impl Entry {
    /// Letters that tell no time stay in the queue's order.
    fn rank(&self) -> Option<(SystemTime, &str)> {
        Some((self.time?, &self.letter))
    }
}

pub(crate) struct Listing {
    /// All letters that were there, selected or not.
    pub total: u64,
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// Largest first.
    pub groups: Vec<Group>,
    texts: SpooledTempFile,
}

impl Listing {
    /// What was rendered for the entry with this index.
    pub fn text(&mut self, index: usize) -> Result<String, Error> {
        let (start, length) = self.entries[index].text;
        let mut text = vec![0; length];
        self.texts.seek(SeekFrom::Start(start)).map_err(no_room)?;
        self.texts.read_exact(&mut text).map_err(no_room)?;
        String::from_utf8(text).map_err(Error::other)
    }

    /// The ids of its letters, or of those in one group.
    pub fn letters(&self, group: Option<usize>) -> Vec<String> {
        let entries = self.entries.iter().filter(|entry| group.is_none_or(|it| it == entry.group));
        entries.map(|entry| entry.letter.clone()).collect()
    }

    async fn fill(
        &mut self,
        pass: &mut Pass<'_>,
        filter: &Filter<'_>,
        enough: usize,
        render: Render<'_>,
    ) -> Result<(), Error> {
        let (mut numbers, mut written, mut latest) = (HashMap::new(), 0, None);
        while let Some(letter) = pass.next().await? {
            let time = letter.time.as_deref().and_then(|time| parse_time(time).ok());
            let is_too_new = self.entries.len() >= enough && time > latest;
            if !is_too_new && filter.matches(&letter, time) {
                let text = render(&letter);
                self.texts.write_all(text.as_bytes()).map_err(no_room)?;
                let parts =
                    [letter.job.as_deref().unwrap_or_default(), &letter.reason, &letter.error];
                let group =
                    *numbers.entry(digest(&parts.map(str::as_bytes))).or_insert_with(|| {
                        self.groups.push(Group::of(&letter, self.groups.len()));
                        self.groups.len() - 1
                    });
                self.entries.push(Entry {
                    letter: letter.letter.clone(),
                    group,
                    time,
                    has_exact_id: filter.has_exact_id(&letter),
                    text: (written, text.len()),
                });
                (written, latest) = (written + text.len() as u64, latest.max(time));
            }
            pass.reading.keep(letter).await?;
        }
        Ok(())
    }

    fn arrange(&mut self, limit: usize) {
        if self.entries.iter().any(|entry| entry.has_exact_id) {
            self.entries.retain(|entry| entry.has_exact_id);
        }
        self.entries.sort_by(|a, b| a.rank().cmp(&b.rank()));
        self.entries.truncate(limit);
        let mut spans = vec![(None, None); self.groups.len()];
        for entry in &self.entries {
            self.groups[entry.group].count += 1;
            spans[entry.group] = (spans[entry.group].0.or(entry.time), entry.time);
        }
        // Times are read through floating point, which can leave them a hair short.
        let written = |time: SystemTime| {
            humantime::format_rfc3339_millis(time + std::time::Duration::from_micros(1)).to_string()
        };
        for (group, (first, last)) in self.groups.iter_mut().zip(spans) {
            (group.first, group.last) = (first.map(written), last.map(written));
        }
        self.groups.retain(|group| group.count > 0);
        self.groups.sort_by(|a, b| a.rank().cmp(&b.rank()));
    }
}

impl Group {
    fn of(letter: &Letter, number: usize) -> Self {
        let (job, reason) = (letter.job.clone(), letter.reason.clone());
        let error = shorten(&letter.error, ERROR_SHOWN);
        Self { number, count: 0, job, reason, error, first: None, last: None }
    }

    fn rank(&self) -> impl Ord {
        (Reverse(self.count), &self.first, &self.job, &self.reason, &self.error)
    }
}

fn no_room(cause: io::Error) -> Error {
    Error::other(format!("cannot keep the listing in a temporary file: {cause}; set TMPDIR"))
}

impl Client {
    /// Reads all letters, and leaves them where they are.
    pub(crate) async fn list_letters(
        &self,
        among: Among,
        selection: &Selection,
        render: Render<'_>,
        observer: Observer<'_>,
    ) -> Result<Listing, Error> {
        let filter = selection.filter(among)?;
        let limit = selection.limit.map_or(usize::MAX, |limit| limit as usize);
        // Which letters have the id that was meant is known only at the end.
        let enough = if selection.id.is_some() { usize::MAX } else { limit };
        let mut pass = Pass::open(self, among, &selection.queue, observer).await?;
        let texts = SpooledTempFile::new(TEXT_IN_MEMORY);
        let mut listing = Listing { total: 0, entries: Vec::new(), groups: Vec::new(), texts };
        let filled = listing.fill(&mut pass, &filter, enough, render).await;
        listing.total = pass.progress.examined;
        filled.and(pass.reading.close().await.map_err(Error::from))?;
        listing.arrange(limit);
        Ok(listing)
    }
}
