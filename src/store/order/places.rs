//! Frees and halts the places of an ordered queue's jobs, and reads them for the operator. `places.lua`
//! has their layout in Redis.
//!
//! A *label* is a job's name and its id, with a space between them. A *verb* is one kind of operation on places.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::Place;
use crate::store::error::StoreError;
use crate::store::fleet::cancels::split_label;
use crate::store::handle::Store;

/// At most this many jobs of a set are listed for the operator, or looked at in one call.
const PAGE: usize = 100;

/// An ordered queue at one moment.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct OrderSummary {
    /// The session of the replica that has the sequencer's lease.
    pub sequencer: Option<String>,
    /// The number of other consumers of the producers' queue. The sequencer does not begin before they have left.
    pub other_consumers: u64,
    /// The queue's own epoch, which is named by the highest place that was given before it began. Redis may not
    /// know the places up to that one.
    #[serde(skip_serializing)]
    pub epoch: Option<u64>,
    /// The number of jobs that have their turn: they run, or wait for a slot or a retry.
    pub running: u64,
    /// The number of jobs that have their turn, and whose copies RabbitMQ does not take from the
    /// sequencer.
    #[serde(rename = "blocked")]
    pub in_turn_but_unforwarded: u64,
    /// The number of dead letters that keep their place.
    pub halted: u64,
    /// The number of jobs that wait for their turn.
    pub waiting: u64,
    /// The number of those waiting jobs that are behind a halt.
    pub parked: u64,
    /// The time for which the oldest of the running jobs has had its turn.
    pub oldest_turn_ms: u64,
}

/// The first place of a key.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct FirstPlace {
    pub key: String,
    #[serde(rename(deserialize = "label"))]
    pub job: String,
    #[serde(default)]
    pub id: String,
    /// The state is `halted`, `running`, `blocked` by RabbitMQ, or `waiting` for another key.
    pub state: String,
    /// The time since the job became a dead letter, or got its turn.
    pub age_ms: u64,
    /// The number of later jobs that conflict with this job on this key.
    pub behind: u64,
}

impl FirstPlace {
    /// Splits the job's label, which the script gives in `job`, into the job's name and id.
    fn split(self) -> Self {
        let (job, id) = split_label(&self.job);
        Self { job: job.to_owned(), id: id.to_owned(), ..self }
    }

    pub fn is_halted(&self) -> bool {
        self.state == "halted"
    }
}

/// What one call has found, and where the next call is to go on.
#[derive(Deserialize)]
struct PageOfPlaces<Next> {
    #[serde(default)]
    first_places: Vec<FirstPlace>,
    #[serde(default)]
    freed: usize,
    next: Option<Next>,
}

/// The two sets of places that wait for no other place.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PlaceSet {
    /// The places that have their turn.
    Turns,
    Halted,
}

/// How far the removal of a queue's places has come, once the queue is no longer ordered.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PlaceRemoval {
    /// A replica still orders the queue.
    Ordered,
    /// Some places are left, so another call is needed.
    Clearing,
    Clear,
}

#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "snake_case")]
enum Verb<'a> {
    Free {
        place: Place,
    },
    Halt {
        place: Place,
    },
    Resume {
        place: Place,
    },
    Retire {
        is_empty: bool,
    },
    Summary,
    List {
        set: PlaceSet,
        from: usize,
        to: usize,
    },
    Explain {
        key: &'a str,
    },
    Skip {
        key: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        label: Option<&'a str>,
    },
    Blockers {
        label: &'a str,
        cursor: &'a str,
    },
    GiveUp {
        label: &'a str,
        set: PlaceSet,
        from: usize,
        to: usize,
    },
}

#[derive(Serialize)]
struct Operation<'a, V> {
    queue: &'a str,
    #[serde(flatten)]
    verb: V,
}

/// One ordered queue's places.
#[derive(Clone)]
pub(crate) struct Places {
    pub(in crate::store) store: Store,
    queue: String,
}

impl Store {
    pub fn places(&self, queue: &str) -> Places {
        Places { store: self.clone(), queue: queue.to_owned() }
    }
}

impl Places {
    /// Runs a verb, and waits for Redis's replicas. After an error the verb may or may not have run.
    pub(in crate::store) async fn call<T: DeserializeOwned>(
        &self,
        verb: impl Serialize,
    ) -> Result<T, StoreError> {
        let operation = Operation { queue: &self.queue, verb };
        let waits_for_replicas = true;
        self.store.run_operation("sequence", operation, waits_for_replicas).await
    }

    /// Runs a verb that changes nothing, and so need not wait for Redis's replicas.
    async fn read<T: DeserializeOwned>(&self, verb: Verb<'_>) -> Result<T, StoreError> {
        let operation = Operation { queue: &self.queue, verb };
        let waits_for_replicas = false;
        self.store.run_operation("sequence", operation, waits_for_replicas).await
    }

    /// Adds a page's first places to `found`, and returns where the next page begins.
    async fn read_page<Next: DeserializeOwned>(
        &self,
        verb: Verb<'_>,
        found: &mut Vec<FirstPlace>,
    ) -> Result<Option<Next>, StoreError> {
        let page: PageOfPlaces<Next> = self.read(verb).await?;
        found.extend(page.first_places.into_iter().map(FirstPlace::split));
        Ok(page.next)
    }

    /// Frees a place, which gives the next jobs their turn. Returns whether there was such a place.
    pub async fn free(&self, place: Place) -> Result<bool, StoreError> {
        self.call(Verb::Free { place }).await
    }

    /// Notes that the job is among the dead letters, and keeps its place. Returns whether it is halted now.
    pub async fn halt(&self, place: Place) -> Result<bool, StoreError> {
        self.call(Verb::Halt { place }).await
    }

    /// Ends a halt. Returns whether the job still has its place, and its turn.
    pub async fn resume(&self, place: Place) -> Result<bool, StoreError> {
        self.call(Verb::Resume { place }).await
    }

    /// Whether the queue is ordered, or was and has not been cleared.
    pub async fn exist(&self) -> Result<bool, StoreError> {
        let meta = self.store.key(format_args!("order:{}:{}:meta", self.queue.len(), self.queue));
        self.store.query(redis::pipe().exists(meta)).await.map(|(exists,)| exists)
    }

    /// Removes some places of a queue that is no longer ordered. `is_empty` says that the broker has no
    /// message with a place left.
    pub async fn retire(&self, is_empty: bool) -> Result<PlaceRemoval, StoreError> {
        self.call(Verb::Retire { is_empty }).await
    }

    pub async fn summary(&self) -> Result<OrderSummary, StoreError> {
        self.read(Verb::Summary).await
    }

    /// Lists the first places of the halted keys, and then of the keys on which jobs wait for a running
    /// job. Only the oldest of each sort are listed.
    pub async fn list(&self) -> Result<Vec<FirstPlace>, StoreError> {
        let mut found = Vec::new();
        for set in [PlaceSet::Halted, PlaceSet::Turns] {
            let mut next = Some(0);
            while let Some(from @ ..PAGE) = next {
                next = self.read_page(Verb::List { set, from, to: PAGE }, &mut found).await?;
            }
        }
        Ok(found)
    }

    /// Lists a key's first place, then the place that it waits for, and so on up to one that waits for
    /// none.
    pub async fn explain(&self, key: &str) -> Result<Vec<FirstPlace>, StoreError> {
        let (mut found, mut next) = (Vec::new(), Some(key.to_owned()));
        while let Some(key) = next.filter(|_| found.len() < PAGE) {
            next = self.read_page(Verb::Explain { key: &key }, &mut found).await?;
        }
        Ok(found)
    }

    /// Lets the jobs behind a key's first place pass it, and returns that place. With `label`, this does nothing
    /// unless the place is that job's.
    pub async fn skip(
        &self,
        key: &str,
        label: Option<&str>,
    ) -> Result<Option<FirstPlace>, StoreError> {
        Ok(self
            .call::<Vec<FirstPlace>>(Verb::Skip { key, label })
            .await?
            .pop()
            .map(FirstPlace::split))
    }

    /// The first places of the keys on which the job with this label waits for its turn.
    pub async fn blockers(&self, label: &str) -> Result<Vec<FirstPlace>, StoreError> {
        // The cursor is that of a Redis scan, which begins at "0".
        let (mut found, mut next) = (Vec::new(), Some("0".to_owned()));
        while let Some(cursor) = next.filter(|_| found.is_empty()) {
            next = self.read_page(Verb::Blockers { label, cursor: &cursor }, &mut found).await?;
        }
        Ok(found)
    }

    /// Frees the places that the job with this label has in that set, and returns their number.
    pub async fn give_up(&self, label: &str, set: PlaceSet) -> Result<usize, StoreError> {
        let (mut next, mut total) = (Some(0), 0);
        while let Some(from) = next {
            let page: PageOfPlaces<usize> =
                self.call(Verb::GiveUp { label, set, from, to: from + PAGE }).await?;
            total += page.freed;
            // `next` is a rank in the set from before this page's places were freed.
            next = page.next.map(|rank| rank.saturating_sub(page.freed));
        }
        Ok(total)
    }
}
