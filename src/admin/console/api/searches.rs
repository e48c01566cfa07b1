//! Keeps the console's latest searches. A *search* is one listing of dead letters or delayed jobs.
//! It is kept so that its further pages, and actions on it, refer to the same letters.
//!
//! A listing sorts the letters that match its filters into *groups*, each with one job, reason and error.
//! Its `total` counts all letters that were read, whether they matched or not.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::broker::LetterKind;
use crate::client::{Listing, ReadProgress};
use crate::error::Error;

const MAX_KEPT: usize = 4;
/// The route that keeps a search calls `Searches::forget` for it after this long.
pub(super) const SEARCH_TTL: Duration = Duration::from_secs(30 * 60);
const MAX_GROUPS: usize = 50;

pub(super) struct Search {
    pub id: String,
    pub kind: LetterKind,
    pub queue: String,
    /// A description of the search's filters, for the log.
    pub filters: String,
    pub read_at: SystemTime,
    pub listing: Listing,
    /// The ids of the letters that actions have since changed, or found missing.
    pub gone: HashSet<String>,
}

#[derive(Serialize)]
pub(super) struct Page {
    #[serde(flatten)]
    counts: Value,
    letters: Vec<Box<RawValue>>,
}

impl Search {
    /// Returns a page of all letters, or of one group. Letters that are gone stay in the list, so
    /// that no page shifts.
    pub fn page(
        &mut self,
        group: Option<usize>,
        offset: usize,
        limit: usize,
    ) -> Result<Page, Error> {
        let Listing { entries, groups, total, .. } = &self.listing;
        let mut left = HashMap::<_, u64>::new();
        for entry in entries.iter().filter(|entry| !self.gone.contains(&entry.letter)) {
            *left.entry(entry.group).or_default() += 1;
        }
        let shown_groups = groups.iter().take(MAX_GROUPS).map(|group| {
            let mut shown = json!(group);
            shown["group"] = json!(group.number);
            shown["left"] = json!(left.get(&group.number).unwrap_or(&0));
            shown
        });
        let is_shown = |index: &usize| group.is_none_or(|group| entries[*index].group == group);
        let shown: Vec<_> = (0..entries.len()).filter(is_shown).skip(offset).take(limit).collect();
        let ids = shown.iter().map(|&index| &entries[index].letter);
        let counts = json!({
            "search": self.id,
            "age_ms": self.read_at.elapsed().unwrap_or_default().as_millis() as u64,
            "total": total,
            "matched": entries.len(),
            "left": left.values().sum::<u64>(),
            "groups": Vec::from_iter(shown_groups),
            "more_groups": groups.len().saturating_sub(MAX_GROUPS),
            "gone": Vec::from_iter(ids.filter(|id| self.gone.contains(*id))),
        });
        let read = |index| RawValue::from_string(self.listing.text(index)?).map_err(Error::other);
        Ok(Page { counts, letters: shown.into_iter().map(read).collect::<Result<_, _>>()? })
    }
}

#[derive(Default)]
pub(super) struct Searches {
    /// The searches with their ids, newest first.
    kept: Mutex<VecDeque<(String, Arc<Mutex<Search>>)>>,
    /// The progress of each reading that is under way, by kind of letter and queue.
    progress: Mutex<HashMap<(LetterKind, String), ReadProgress>>,
}

impl Searches {
    pub fn keep(&self, search: Search) {
        let mut kept = self.kept.lock();
        kept.truncate(MAX_KEPT - 1);
        kept.push_front((search.id.clone(), Arc::new(Mutex::new(search))));
    }

    pub fn get(&self, id: &str) -> Option<Arc<Mutex<Search>>> {
        self.kept.lock().iter().find(|(kept_id, _)| kept_id == id).map(|(_, search)| search.clone())
    }

    pub fn forget(&self, id: &str) {
        self.kept.lock().retain(|(kept_id, _)| kept_id != id);
    }

    pub fn progress(&self, kind: LetterKind, queue: &str) -> Option<ReadProgress> {
        self.progress.lock().get(&(kind, queue.to_owned())).copied()
    }

    /// Records a reading's progress. `None` means that the reading has ended.
    pub fn set_progress(&self, kind: LetterKind, queue: &str, progress: Option<ReadProgress>) {
        let mut all = self.progress.lock();
        let key = (kind, queue.to_owned());
        match progress {
            // If this reading waits for another one of ours, keep that one's progress, which says
            // more.
            Some(progress) if progress.waiting => drop(all.entry(key).or_insert(progress)),
            Some(progress) => drop(all.insert(key, progress)),
            None => drop(all.remove(&key)),
        }
    }
}
