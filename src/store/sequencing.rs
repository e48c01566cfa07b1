//! The sequencer's side of an ordered queue's places: its lease, and the steps of its term.
//! `lua/table/sequencing.lua` carries them out.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};
use tokio::sync::mpsc;

use super::error::StoreError;
use super::handle::Store;
use super::places::{OrderSummary, Places};
use super::wire::{Answer, milliseconds};
use crate::job::{Keys, Place, SequencerSource};

/// A message that the sequencer holds, and asks about.
#[derive(Clone, Serialize)]
pub(crate) struct Entry {
    pub place: Place,
    pub source: SequencerSource,
    /// The place is to be made if Redis does not have it.
    pub is_new: bool,
    pub label: String,
    /// Finds the place again if the message is redelivered.
    pub fingerprint: String,
    #[serde(flatten, serialize_with = "writes_and_reads")]
    pub keys: Arc<Keys>,
}

fn writes_and_reads<S: Serializer>(keys: &Keys, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map([("writes", keys.write()), ("reads", keys.read())])
}

/// The broker has confirmed a copy in the queue `to`, or else where the replicas take it.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Move {
    pub place: Place,
    pub from: SequencerSource,
    pub to: Option<SequencerSource>,
}

#[derive(Clone, Default, Serialize)]
pub(crate) struct Step {
    pub term: u64,
    /// Rises with each call, so that one which was given up on cannot run after a later one.
    pub serial: u64,
    pub last: Place,
    pub moves: Vec<Move>,
    /// Places whose messages are not in the queue that should have them.
    pub lost: Vec<(Place, SequencerSource)>,
    pub entries: Vec<Entry>,
    /// The `unread` for which the waiting messages have been read.
    pub has_read: Option<u64>,
    pub surveys: bool,
    /// The broker does not take the copies of jobs that have their turn.
    pub is_blocked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "is", rename_all = "lowercase")]
pub(crate) enum PlaceStanding {
    Turn,
    /// Another copy of the message has been sent on.
    Sent,
    /// `ahead` counts the earlier places in the longest of its lines.
    Waiting {
        ahead: u64,
    },
    /// It waits behind a halt.
    Halted,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Stepped {
    /// The term is over, and the step has done nothing.
    pub is_deposed: bool,
    /// One for each entry.
    pub standings: Vec<PlaceStanding>,
    /// The labels of the lost places that it has freed.
    pub lost: Vec<String>,
    /// Changes whenever a halt begins or ends.
    pub halts: Option<u64>,
    /// Set while there may be waiting messages that have no place.
    pub unread: Option<u64>,
    /// Another step may give more places their turn.
    pub has_more: bool,
    pub survey: Option<Survey>,
}

#[derive(Deserialize)]
pub(crate) struct Survey {
    pub summary: OrderSummary,
    /// By source, some of the places that have their turn and are not sent on.
    pub due: [Vec<Place>; 3],
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    /// Another replica has the lease.
    Following,
    /// We have it, and other consumers have yet to go.
    Waiting,
    /// We have it, and more calls must remove the places of an earlier epoch.
    Clearing,
    Leading,
}

#[derive(Deserialize)]
pub(crate) struct Lead {
    pub is: Role,
    pub summary: OrderSummary,
    #[serde(default)]
    pub term: u64,
    #[serde(default)]
    pub last: Place,
    /// The places of the messages that earlier sequencers left on the queue, with their fingerprints.
    #[serde(default)]
    pub unsent: Vec<(Place, String)>,
    /// It is the queue's first term since the namespace was migrated from format 1.
    #[serde(default)]
    pub is_first_term: bool,
}

#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "lowercase")]
enum Verb<'a> {
    Lead {
        lease: u64,
        listener: String,
        others: Option<u32>,
        known_epoch: Place,
    },
    Step {
        lease: u64,
        #[serde(flatten)]
        step: &'a Step,
    },
    Resign,
}

/// One replica's bid to be a queue's sequencer.
pub(crate) struct Sequencing {
    places: Places,
    listener: String,
}

/// Tells of places that have got their turn. It can miss some.
pub(crate) struct Turns {
    notices: mpsc::UnboundedReceiver<Answer>,
    store: Store,
}

impl Turns {
    /// False if a notice may tell of a commit that Redis's replicas have yet to confirm.
    pub fn are_final(&self) -> bool {
        !self.store.0.session.rounds.latest.borrow().has_replicas
    }

    /// The place, and for how long the one before it had its turn. The place 0 says that a step would
    /// give more places their turn. Cancel safe.
    pub async fn next(&mut self) -> Option<(Place, Duration)> {
        let notice = self.notices.recv().await?;
        Some((notice.token, Duration::from_millis(notice.retry_ms)))
    }
}

impl Store {
    pub fn sequencing(&self, queue: &str) -> (Sequencing, Turns) {
        let session = &self.0.session;
        let serial = session.listener_serial.fetch_add(1, Ordering::Relaxed);
        let (listener, (sender, notices)) =
            (format!("{}.{serial:x}", session.id), mpsc::unbounded_channel());
        session.listeners.lock().insert(listener.clone(), sender);
        let turns = Turns { notices, store: self.clone() };
        (Sequencing { places: self.places(queue), listener }, turns)
    }
}

impl Drop for Sequencing {
    fn drop(&mut self) {
        self.places.store.0.session.listeners.lock().remove(&self.listener);
    }
}

impl Sequencing {
    /// Takes or renews the lease. `others` counts the other consumers of the queue, where we know.
    /// `known_epoch` is the latest epoch of the places that the caller has seen, or 0.
    pub async fn lead(
        &self,
        lease: Duration,
        others: Option<u32>,
        known_epoch: Place,
    ) -> Result<Lead, StoreError> {
        let listener = format!("{}.0", self.listener);
        self.places
            .call(Verb::Lead { lease: milliseconds(lease), listener, others, known_epoch })
            .await
    }

    pub async fn step(&self, lease: Duration, step: &Step) -> Result<Stepped, StoreError> {
        self.places.call(Verb::Step { lease: milliseconds(lease), step }).await
    }

    pub async fn resign(&self) -> Result<(), StoreError> {
        self.places.call::<bool>(Verb::Resign).await.map(drop)
    }
}
