//! Lists the letters that match a selection, sorted by time and counted by job, reason and error.
//!
//! The sort order is known only after the last letter. So the text to show for each letter is kept
//! in a temporary file, and memory use does not grow with the bodies.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::SystemTime;

use serde::Serialize;
use tempfile::SpooledTempFile;

use super::reader::{LetterReader, ProgressCallback};
use super::selection::{LetterFilter, Selection};
use crate::broker::{Letter, LetterKind, truncate_middle};
use crate::client::Client;
use crate::config::parse_time;
use crate::error::Error;
use crate::job::digest;

/// A listing moves its text to a temporary file once it has more than this many bytes.
const MAX_TEXT_IN_MEMORY: usize = 4 << 20;
/// A group's error is cut to this length, because there can be a group for every letter.
const MAX_GROUP_ERROR: usize = 400;

/// A function that makes the text which a listing keeps for a letter.
pub(crate) type RenderLetter<'a> = &'a mut (dyn FnMut(&Letter) -> String + Send);

/// The letters that have the same job, reason and error.
#[derive(Serialize)]
pub(crate) struct ErrorGroup {
    /// The number by which a [`ListedLetter`] refers to this group.
    #[serde(skip)]
    pub number: usize,
    pub count: u64,
    pub job: Option<String>,
    pub reason: String,
    pub error: String,
    /// The times of the group's first and last letter.
    pub first: Option<String>,
    pub last: Option<String>,
}

pub(crate) struct ListedLetter {
    pub letter_id: String,
    /// The number of the letter's [`ErrorGroup`].
    pub group: usize,
    /// When the job died, or when it is due.
    time: Option<SystemTime>,
    /// Whether the job's id equals the `id` filter, surrounding spaces included. If any letter's does, the
    /// letters that match only without those spaces are dropped.
    pub has_exact_id: bool,
    /// The offset and the length of the letter's text in [`LetterListing::texts`].
    text_range: (u64, usize),
}

impl ListedLetter {
    /// Letters with no time all have the same key, so they stay in the queue's order.
    fn sort_key(&self) -> Option<(SystemTime, &str)> {
        Some((self.time?, &self.letter_id))
    }
}

pub(crate) struct LetterListing {
    pub kind: LetterKind,
    pub queue: String,
    /// The number of letters that were read, whether they matched or not.
    pub examined: u64,
    /// The matching letters, oldest first.
    pub entries: Vec<ListedLetter>,
    /// The groups of the matching letters, largest first.
    pub groups: Vec<ErrorGroup>,
    texts: SpooledTempFile,
}

impl LetterListing {
    /// Returns the text that was rendered for the letter at this index of `entries`.
    pub fn text(&mut self, index: usize) -> Result<String, Error> {
        let (start, length) = self.entries[index].text_range;
        let mut text = vec![0; length];
        self.texts.seek(SeekFrom::Start(start)).map_err(file_error)?;
        self.texts.read_exact(&mut text).map_err(file_error)?;
        String::from_utf8(text).map_err(Error::other)
    }

    /// Returns the ids of all listed letters, or of those in one error group.
    pub fn letter_ids(&self, group: Option<usize>) -> Vec<String> {
        let is_in_group = |entry: &&ListedLetter| group.is_none_or(|number| number == entry.group);
        self.entries.iter().filter(is_in_group).map(|entry| entry.letter_id.clone()).collect()
    }

    /// Reads every letter, and adds those that match. Once the listing has `keep_oldest` letters,
    /// it skips any letter that is newer than all of them.
    async fn read_matches(
        &mut self,
        reader: &mut LetterReader<'_>,
        filter: &LetterFilter<'_>,
        keep_oldest: usize,
        render: RenderLetter<'_>,
    ) -> Result<(), Error> {
        let mut group_numbers = HashMap::new();
        let mut text_offset = 0;
        let mut latest = None;
        while let Some(letter) = reader.next().await? {
            let time = letter.time.as_deref().and_then(|time| parse_time(time).ok());
            let is_too_new = self.entries.len() >= keep_oldest && time > latest;
            if !is_too_new && filter.matches(&letter, time) {
                let text = render(&letter);
                self.texts.write_all(text.as_bytes()).map_err(file_error)?;
                let parts =
                    [letter.job.as_deref().unwrap_or_default(), &letter.reason, &letter.error];
                let key = digest(&parts.map(str::as_bytes));
                let group = *group_numbers.entry(key).or_insert(self.groups.len());
                if group == self.groups.len() {
                    self.groups.push(ErrorGroup::of(&letter, group));
                }
                self.entries.push(ListedLetter {
                    letter_id: letter.letter_id.clone(),
                    group,
                    time,
                    has_exact_id: filter.has_exact_id(&letter),
                    text_range: (text_offset, text.len()),
                });
                text_offset += text.len() as u64;
                latest = latest.max(time);
            }
            reader.reading.keep(letter).await?;
        }
        Ok(())
    }

    /// Sorts the letters, keeps the oldest `limit`, and fills in the groups' counts and times.
    fn sort_and_count(&mut self, limit: usize) {
        if self.entries.iter().any(|entry| entry.has_exact_id) {
            self.entries.retain(|entry| entry.has_exact_id);
        }
        self.entries.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
        self.entries.truncate(limit);
        let mut spans = vec![(None, None); self.groups.len()];
        for entry in &self.entries {
            self.groups[entry.group].count += 1;
            spans[entry.group] = (spans[entry.group].0.or(entry.time), entry.time);
        }
        let format_time = |time| humantime::format_rfc3339_millis(time).to_string();
        for (group, (first, last)) in self.groups.iter_mut().zip(spans) {
            (group.first, group.last) = (first.map(format_time), last.map(format_time));
        }
        self.groups.retain(|group| group.count > 0);
        self.groups.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
    }
}

impl ErrorGroup {
    fn of(letter: &Letter, number: usize) -> Self {
        let (job, reason) = (letter.job.clone(), letter.reason.clone());
        let error = truncate_middle(&letter.error, MAX_GROUP_ERROR);
        Self { number, count: 0, job, reason, error, first: None, last: None }
    }

    fn sort_key(&self) -> impl Ord {
        (Reverse(self.count), &self.first, &self.job, &self.reason, &self.error)
    }
}

fn file_error(cause: io::Error) -> Error {
    Error::other(format!("cannot keep the listing in a temporary file: {cause}; set TMPDIR"))
}

impl Client {
    /// Lists the letters that match `selection`. It reads all letters, and removes none.
    pub(crate) async fn list_letters(
        &self,
        kind: LetterKind,
        selection: &Selection,
        render: RenderLetter<'_>,
        on_progress: ProgressCallback<'_>,
    ) -> Result<LetterListing, Error> {
        let filter = selection.to_filter(kind)?;
        let limit = selection.limit.map_or(usize::MAX, |limit| limit as usize);
        // With an `id` filter no match may be skipped, because only the end of the reading shows
        // whether any letter has the exact id.
        let keep_oldest = if selection.id.is_some() { usize::MAX } else { limit };
        let mut reader = LetterReader::open(self, kind, &selection.queue, on_progress).await?;
        let mut listing = LetterListing {
            kind,
            queue: selection.queue.clone(),
            examined: 0,
            entries: Vec::new(),
            groups: Vec::new(),
            texts: SpooledTempFile::new(MAX_TEXT_IN_MEMORY),
        };
        let filled = listing.read_matches(&mut reader, &filter, keep_oldest, render).await;
        listing.examined = reader.progress.examined;
        filled.and(reader.reading.close().await.map_err(Error::from))?;
        listing.sort_and_count(limit);
        Ok(listing)
    }

    pub(crate) async fn list_without_text(
        &self,
        kind: LetterKind,
        selection: &Selection,
        on_progress: ProgressCallback<'_>,
    ) -> Result<LetterListing, Error> {
        self.list_letters(kind, selection, &mut |_| String::new(), on_progress).await
    }
}
