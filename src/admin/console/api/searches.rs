//! The latest listings of letters, kept for their further pages and for actions on them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::broker::Among;
use crate::client::{Listing, Progress};
use crate::error::Error;

const MAX_KEPT: usize = 4;
pub(super) const SEARCH_LIFE: Duration = Duration::from_secs(30 * 60);
const MAX_GROUPS: usize = 50;

pub(super) struct Search {
    pub id: String,
    pub among: Among,
    pub queue: String,
    /// In words, for the log.
    pub filters: String,
    pub read_at: SystemTime,
    pub listing: Listing,
    /// The letters that actions have since changed, or found missing.
    pub gone: HashSet<String>,
}

#[derive(Serialize)]
pub(super) struct Page {
    #[serde(flatten)]
    counts: Value,
    letters: Vec<Box<RawValue>>,
}

impl Search {
    /// Letters that are gone keep their place, so that no page shifts.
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
        let shown_groups = groups.iter().take(MAX_GROUPS).map(|it| {
            let mut shown = json!(it);
            (shown["group"], shown["left"]) =
                (json!(it.number), json!(left.get(&it.number).unwrap_or(&0)));
            shown
        });
        let is_shown = |at: &usize| group.is_none_or(|group| entries[*at].group == group);
        let shown: Vec<_> = (0..entries.len()).filter(is_shown).skip(offset).take(limit).collect();
        let ids = shown.iter().map(|&at| &entries[at].letter);
        let counts = json!({
            "search": self.id,
            "age_ms": self.read_at.elapsed().unwrap_or_default().as_millis() as u64,
            "total": total,
            "examined": total,
            "matched": entries.len(),
            "left": left.values().sum::<u64>(),
            "groups": Vec::from_iter(shown_groups),
            "more_groups": groups.len().saturating_sub(MAX_GROUPS),
            "gone": Vec::from_iter(ids.filter(|id| self.gone.contains(*id))),
        });
        let read = |at| RawValue::from_string(self.listing.text(at)?).map_err(Error::other);
        Ok(Page { counts, letters: shown.into_iter().map(read).collect::<Result<_, _>>()? })
    }
}

#[derive(Default)]
pub(super) struct Searches {
    kept: Mutex<VecDeque<(String, Arc<Mutex<Search>>)>>,
    /// Of the readings under way, by queue.
    progress: Mutex<HashMap<(Among, String), Progress>>,
}

impl Searches {
    pub fn keep(&self, search: Search) {
        let mut kept = self.kept.lock();
        kept.truncate(MAX_KEPT - 1);
        kept.push_front((search.id.clone(), Arc::new(Mutex::new(search))));
    }

    pub fn get(&self, id: &str) -> Option<Arc<Mutex<Search>>> {
        self.kept.lock().iter().find(|(kept, _)| kept == id).map(|(_, search)| search.clone())
    }

    pub fn forget(&self, id: &str) {
        self.kept.lock().retain(|(kept, _)| kept != id);
    }

    pub fn progress(&self, among: Among, queue: &str) -> Option<Progress> {
        self.progress.lock().get(&(among, queue.to_owned())).copied()
    }

    /// `None` ends a reading.
    pub fn note_progress(&self, among: Among, queue: &str, progress: Option<Progress>) {
        let (mut all, key) = (self.progress.lock(), (among, queue.to_owned()));
        match progress {
            // If the reader that it waits for is ours too, that one's progress says more.
            Some(progress) if progress.waiting => drop(all.entry(key).or_insert(progress)),
            Some(progress) => drop(all.insert(key, progress)),
            None => drop(all.remove(&key)),
        }
    }
}
