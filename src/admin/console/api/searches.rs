//! Keeps the console's latest searches. A *search* is one listing of dead letters or delayed jobs.
//! It is kept so that its further pages, and actions on it, refer to the same letters.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::broker::LetterKind;
use crate::client::{LetterListing, ReadProgress};
use crate::error::Error;

const MAX_KEPT: usize = 4;
const SEARCH_TTL: Duration = Duration::from_secs(30 * 60);
const MAX_GROUPS: usize = 50;

pub(super) struct LetterSearch {
    pub id: String,
    /// A description of the search's filters, for the log.
    pub filters: String,
    pub read_at: SystemTime,
    pub listing: LetterListing,
    /// The ids of the letters that actions have since changed, or found missing.
    pub gone: HashSet<String>,
}

#[derive(Serialize)]
pub(super) struct LetterPage {
    #[serde(flatten)]
    counts: Value,
    letters: Vec<Box<RawValue>>,
}

impl LetterSearch {
    /// Returns a page of all letters, or of one error group. Letters that are gone stay in the list, so
    /// that no page shifts.
    pub fn page(
        &mut self,
        group: Option<usize>,
        offset: usize,
        limit: usize,
    ) -> Result<LetterPage, Error> {
        let LetterListing { entries, groups, examined, .. } = &self.listing;
        let mut left = HashMap::<_, u64>::new();
        for entry in entries.iter().filter(|entry| !self.gone.contains(&entry.letter_id)) {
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
        let ids = shown.iter().map(|&index| &entries[index].letter_id);
        let counts = json!({
            "search": self.id,
            "age_ms": self.read_at.elapsed().unwrap_or_default().as_millis() as u64,
            "total": examined,
            "matched": entries.len(),
            "left": left.values().sum::<u64>(),
            "groups": Vec::from_iter(shown_groups),
            "more_groups": groups.len().saturating_sub(MAX_GROUPS),
            "gone": Vec::from_iter(ids.filter(|id| self.gone.contains(*id))),
        });
        let read = |index| RawValue::from_string(self.listing.text(index)?).map_err(Error::other);
        Ok(LetterPage { counts, letters: shown.into_iter().map(read).collect::<Result<_, _>>()? })
    }
}

/// The progress of each reading that is under way, by kind of letter and queue.
type ProgressByQueue = Mutex<HashMap<(LetterKind, String), ReadProgress>>;

#[derive(Default)]
pub(super) struct LetterSearches {
    /// The searches with their ids, newest first.
    kept: Mutex<VecDeque<(String, Arc<Mutex<LetterSearch>>)>>,
    progress: ProgressByQueue,
}

impl LetterSearches {
    /// Keeps a search until `SEARCH_TTL` has passed, or until newer ones push it out.
    pub fn keep(self: Arc<Self>, search: LetterSearch) {
        let id = search.id.clone();
        let mut kept = self.kept.lock();
        kept.truncate(MAX_KEPT - 1);
        kept.push_front((id.clone(), Arc::new(Mutex::new(search))));
        drop(kept);
        tokio::spawn(async move {
            tokio::time::sleep(SEARCH_TTL).await;
            self.kept.lock().retain(|(kept_id, _)| *kept_id != id);
        });
    }

    pub fn get(&self, id: &str) -> Option<Arc<Mutex<LetterSearch>>> {
        self.kept.lock().iter().find(|(kept_id, _)| kept_id == id).map(|(_, search)| search.clone())
    }

    pub fn progress(&self, kind: LetterKind, queue: &str) -> Option<ReadProgress> {
        self.progress.lock().get(&(kind, queue.to_owned())).copied()
    }

    /// Returns a callback that records a reading's progress. Dropping the callback removes the record.
    pub fn progress_recorder(&self, kind: LetterKind, queue: &str) -> impl Fn(ReadProgress) + Sync {
        let record = ProgressRecord { all: &self.progress, key: (kind, queue.to_owned()) };
        move |progress| record.update(progress)
    }
}

struct ProgressRecord<'a> {
    all: &'a ProgressByQueue,
    key: (LetterKind, String),
}

impl ProgressRecord<'_> {
    fn update(&self, progress: ReadProgress) {
        let mut all = self.all.lock();
        // If this reading waits for another one of ours, keep that one's progress, which says more.
        if !(progress.waiting && all.contains_key(&self.key)) {
            all.insert(self.key.clone(), progress);
        }
    }
}

impl Drop for ProgressRecord<'_> {
    fn drop(&mut self) {
        self.all.lock().remove(&self.key);
    }
}
