//! The sequencer's side of an ordered queue's places: its lease, and the steps of its term.
//! `sequencing.lua` carries them out.
//!
//! A *step* is one call in which the sequencer tells Redis what it has done and asks about places. A *source*
//! is a queue that it reads: the producers' queue, that of the jobs with a long wait, or that of the parked
//! jobs. An *epoch* here is the queue's own, and not the namespace's: a new one begins when Redis may have
//! lost places, and it is named by the last place before it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};
use tokio::sync::mpsc;

use super::places::{OrderSummary, Places};
use crate::job::{Keys, Place, SequencerSource};
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::{ScriptAnswer, milliseconds};

/// A message that the sequencer holds, and asks about.
#[derive(Clone, Serialize)]
pub(crate) struct StepMessage {
    pub place: Place,
    pub source: SequencerSource,
    /// Redis is to create the place if it is missing.
    pub is_new: bool,
    /// The job's name and its id.
    pub label: String,
    /// The message's fingerprint, which finds the place again if the message is redelivered.
    pub fingerprint: String,
    /// The id of the message's lineage, which the redelivery that gets this place continues.
    pub lineage_id: String,
    /// The unsent places of equal messages, one of whose lineages this message may have taken. Redis is to forget those
    /// lineages, as a redelivery that continued the same one would pass for this message's duplicate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outdated_places: Vec<Place>,
    #[serde(flatten, serialize_with = "writes_and_reads")]
    pub keys: Arc<Keys>,
}

fn writes_and_reads<S: Serializer>(keys: &Keys, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map([("writes", keys.write()), ("reads", keys.read())])
}

/// A message whose copy the broker has confirmed. The copy is in the sequencer's queue `to`, or with
/// `None` in the queue from which the replicas take jobs.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct MessageMove {
    pub place: Place,
    pub from: SequencerSource,
    pub to: Option<SequencerSource>,
}

/// What the sequencer tells Redis in one call.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Step {
    pub term: u64,
    /// The serial rises with each call, so that a call which was given up on cannot run after a later
    /// one.
    pub serial: u64,
    /// The latest place that the sequencer has given out.
    pub last: Place,
    pub moves: Vec<MessageMove>,
    /// The places whose messages are not in the queue that should have them.
    pub lost: Vec<(Place, SequencerSource)>,
    pub messages: Vec<StepMessage>,
    /// The value of [`StepReply::wanted_reread_id`] for which the sequencer has read all waiting messages.
    #[serde(rename = "has_read")]
    pub finished_reread_id: Option<u64>,
    /// The reply is to include a [`TurnSurvey`].
    pub wants_survey: bool,
    /// Forwarding is held up at present, as by a full queue or an alarm in the broker. Redis only reports this to the
    /// operator, and gives out turns as before.
    pub is_blocked: bool,
}

/// Whether a place has its turn, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "is", rename_all = "lowercase")]
pub(crate) enum PlaceStatus {
    Turn,
    /// Another copy of the message has been sent on.
    Sent,
    /// The place waits. `ahead` counts the earlier places in the longest of its lines.
    Waiting {
        ahead: u64,
    },
    /// The place waits behind a halt.
    Halted,
}

/// Redis's reply to a [`Step`].
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct StepReply {
    /// The term is over, and the step has done nothing.
    pub is_deposed: bool,
    /// The status of the place of each of the step's messages.
    pub statuses: Vec<PlaceStatus>,
    /// For each of those places, this has the place just before it on each key on which it waits. The list is empty
    /// unless all of that waiting is of a writer for a writer.
    pub predecessors: Vec<Vec<Place>>,
    /// The labels of the jobs whose lost places the step has freed.
    pub lost: Vec<String>,
    /// This value changes whenever a halt begins or ends.
    pub halts: Option<u64>,
    /// This is set while there may be waiting or parked messages whose places Redis lacks. Each new value
    /// asks the sequencer to read those messages again, and [`Step::finished_reread_id`] clears it.
    #[serde(rename = "unread")]
    pub wanted_reread_id: Option<u64>,
    /// Another step may give more places their turn.
    pub has_more: bool,
    pub survey: Option<TurnSurvey>,
}

/// An overview of the queue, from which the sequencer learns of the turns whose notices it has missed.
#[derive(Deserialize)]
pub(crate) struct TurnSurvey {
    pub summary: OrderSummary,
    /// For each source, this has some of the places that have their turn and whose messages are not
    /// sent on yet. The sources are those of `SequencerSource::FIXED`.
    pub due: [Vec<Place>; 3],
    /// The same for the overflow queues, each place after the number of its queue.
    pub due_in_overflow: Vec<(usize, Place)>,
}

impl TurnSurvey {
    pub fn due_in(&self, source: SequencerSource) -> Vec<Place> {
        let Some(number) = source.overflow_number() else {
            return self.due[source.index()].clone();
        };
        let own = self.due_in_overflow.iter().filter(|(queue, _)| *queue == number);
        own.map(|&(_, place)| place).collect()
    }
}

/// How far this replica is from being the queue's sequencer.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SequencerRole {
    /// Another replica has the sequencer's lease.
    Following,
    /// This replica has the lease, and other consumers have yet to leave the queue.
    Waiting,
    /// This replica has the lease, and more calls must remove the places of an earlier epoch.
    Clearing,
    Leading,
}

/// A place whose message an earlier sequencer has left on the producers' queue.
#[derive(Deserialize)]
pub(crate) struct UnsentPlace {
    pub place: Place,
    pub fingerprint: String,
    /// Format 1 stored no lineage with a place.
    pub lineage_id: Option<String>,
}

/// Redis's reply to an attempt to take or renew the sequencer's lease.
#[derive(Deserialize)]
pub(crate) struct LeaseReply {
    pub is: SequencerRole,
    pub summary: OrderSummary,
    #[serde(default)]
    pub term: u64,
    #[serde(default)]
    pub last: Place,
    #[serde(default)]
    pub unsent: Vec<UnsentPlace>,
    /// This term is the queue's first since the namespace was migrated from format 1, the older layout
    /// of our Redis keys.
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

/// The calls by which a replica becomes a queue's sequencer, and acts as that.
pub(crate) struct SequencerClient {
    places: Places,
    listener: String,
}

/// The notices of places that have got their turn. Some notices can be lost.
pub(crate) struct TurnNotices {
    notices: mpsc::UnboundedReceiver<ScriptAnswer>,
    store: Store,
}

pub(crate) enum TurnNotice {
    /// The place has got its turn. Unless that `is_confirmed`, Redis's replicas may lack the commit that gave it, so a
    /// step must ask about the place.
    Turn { place: Place, previous_job_took: Duration, is_confirmed: bool },
    /// A step would give more places their turn.
    StepWanted,
}

impl TurnNotices {
    /// This is cancel safe.
    pub async fn next(&mut self) -> Option<TurnNotice> {
        // A turn's notice reuses two fields of a lock's: `token` for the place, `retry_ms` for the time.
        let ScriptAnswer { token: place, retry_ms, .. } = self.notices.recv().await?;
        Some(if place == 0 {
            TurnNotice::StepWanted
        } else {
            let is_confirmed = !self.store.0.session.checks.latest.borrow().has_replicas;
            TurnNotice::Turn {
                place,
                previous_job_took: Duration::from_millis(retry_ms),
                is_confirmed,
            }
        })
    }
}

impl Store {
    pub fn sequencing(&self, queue: &str) -> (SequencerClient, TurnNotices) {
        let (listener, notices) = self.0.session.add_listener();
        let turns = TurnNotices { notices, store: self.clone() };
        (SequencerClient { places: self.places(queue), listener }, turns)
    }
}

impl Drop for SequencerClient {
    fn drop(&mut self) {
        self.places.store.0.session.remove_listener(&self.listener);
    }
}

impl SequencerClient {
    /// Takes or renews the lease. `others` counts the other consumers of the queue, where we know.
    /// `known_epoch` is the latest epoch of the places that the caller has seen, or 0.
    pub async fn lead(
        &self,
        lease: Duration,
        others: Option<u32>,
        known_epoch: Place,
    ) -> Result<LeaseReply, StoreError> {
        // Notices are addressed as `<listener>.<request id>`. A sequencer has no request, so its id is 0.
        let listener = format!("{}.0", self.listener);
        self.places
            .call(Verb::Lead { lease: milliseconds(lease), listener, others, known_epoch })
            .await
    }

    pub async fn step(&self, lease: Duration, step: &Step) -> Result<StepReply, StoreError> {
        self.places.call(Verb::Step { lease: milliseconds(lease), step }).await
    }

    pub async fn resign(&self) -> Result<(), StoreError> {
        self.places.call::<bool>(Verb::Resign).await.map(drop)
    }
}
