//! The witness is what RabbitMQ keeps of a namespace, so that an empty or outdated Redis is noticed even if
//! no replica ran when it lost its data.
//!
//! For each queue whose jobs have keys, the existence of an exchange records each of three *facts*: that
//! the namespace has been used, that it has held state, and the token of a recent commit. Redis lists
//! the tokens that replicas have written to the witness. If the namespace has been used and none of
//! those tokens has its exchange, Redis has lost data. A new token is written before the other facts,
//! and before the old token is removed, so a Redis that has all its data always passes.
//!
//! Commits are named by their tokens alone. The `positions` of an `ExpectedWitness` are such tokens too.

pub(super) mod status;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::event::{Events, ReplicaEvent};
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, WitnessExchanges};
use crate::job::digest;
use crate::store::{Durability, ExpectedWitness, Store, StoreError};

/// How often Redis is asked whether the witness is due to be written.
const PERIOD: Duration = Duration::from_secs(1);
const FACT_LENGTH: usize = 12;

#[derive(Debug, thiserror::Error)]
enum WitnessError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

#[derive(Clone, Copy)]
enum Fact {
    Used,
    HeldState,
    Commit(u64),
}

/// The task that compares Redis with the witness, and keeps the witness current.
pub(super) struct WitnessKeeper {
    shared: Arc<Shared>,
    store: Store,
    events: Events,
    exchanges: Option<WitnessExchanges>,
    is_loss_logged: bool,
}

impl WitnessKeeper {
    pub fn new(shared: &Arc<Shared>, events: Events) -> Option<Self> {
        let store = shared.store.clone()?;
        Some(Self { shared: shared.clone(), store, events, exchanges: None, is_loss_logged: false })
    }

    /// Keeps the witness current until the worker is `closing`, and then writes the token of the last
    /// commit.
    pub async fn run_until(mut self, closing: CancellationToken) {
        closing.run_until_cancelled(self.keep_current()).await;
        self.finish().await;
    }

    async fn keep_current(&mut self) {
        let (mut backoff, mut durability) = (Backoff::reconnecting(), self.store.durability());
        // No witness is kept if no job has keys, or if the broker forbids the exchanges.
        while self.shared.witness.is_kept() {
            self.store.until_answering().await;
            let before = durability.borrow().clone();
            let is_last = false;
            match self.check_and_write(&before, is_last).await {
                Ok(()) => backoff = Backoff::reconnecting(),
                Err(WitnessError::Broker(error)) if error.is_access_refused() => {
                    error!(
                        "an empty Redis goes unnoticed unless a replica runs at the time: {error}; give RabbitMQ's user the configure permission on Q.dead.* for each queue Q"
                    );
                    self.shared.witness.is_forbidden.store(true, Ordering::Relaxed);
                }
                Err(error) => {
                    // An outage of Redis is in the log already.
                    if matches!(error, WitnessError::Broker(_)) && backoff.is_worth_a_warning() {
                        warn!("cannot compare Redis with its witness in RabbitMQ: {error}");
                    }
                    sleep(backoff.next()).await;
                    continue;
                }
            }
            self.events.send(ReplicaEvent::WitnessChanged);
            self.log_loss();
            let summary = |state: &Durability| (state.epoch(), state.has_state(), state.is_lost());
            let changed = durability.wait_for(|now| summary(now) != summary(&before));
            tokio::select! {
                _ = changed => {}
                () = sleep(PERIOD) => {}
            }
        }
    }

    async fn finish(mut self) {
        let (witness, durability) =
            (&self.shared.witness, self.store.durability().borrow().clone());
        // The witness follows commits only if there is state or an ordered queue. Otherwise only locks can be
        // lost, and any token will do.
        if witness.is_kept()
            && witness.has_checked(&durability)
            && witness.follows_commits(&durability)
        {
            let is_last = true;
            let _ = self.check_and_write(&durability, is_last).await;
        }
        if let Some(exchanges) = self.exchanges {
            exchanges.close().await;
        }
    }

    fn log_loss(&mut self) {
        let loss = self.store.loss();
        match (std::mem::replace(&mut self.is_loss_logged, loss.is_some()), loss) {
            (false, Some(loss)) => error!("{loss}"),
            (true, None) => info!("Redis's data is restored or its loss accepted, so jobs go on"),
            _ => {}
        }
    }

    async fn check_and_write(
        &mut self,
        durability: &Durability,
        is_last: bool,
    ) -> Result<(), WitnessError> {
        let shared = self.shared.clone();
        let witness = &shared.witness;
        let is_new_epoch = !witness.has_checked(durability);
        if is_new_epoch {
            for queue in &witness.queues {
                self.check(queue, durability.epoch()).await?;
            }
        }
        if self.store.loss().is_some() {
            self.accept_whole_import(durability.epoch()).await?;
        } else {
            // Acks wait until the witness says that the namespace has held state.
            let is_first_state =
                durability.has_state() && !witness.knows_of_state.load(Ordering::Relaxed);
            for queue in &witness.queues {
                let is_urgent = is_new_epoch || is_first_state || is_last;
                self.write(queue, durability, is_urgent).await?;
            }
            witness.knows_of_state.store(durability.has_state(), Ordering::Relaxed);
        }
        witness.checked_epoch.store(durability.epoch(), Ordering::Relaxed);
        // A witness that does not follow commits is seldom written again.
        // An idle connection would cost a thread.
        if let Some(exchanges) = self.exchanges.take_if(|_| !witness.follows_commits(durability)) {
            exchanges.close().await;
        }
        Ok(())
    }

    /// Compares Redis with one queue's witness, and notes a loss if they do not match.
    async fn check(&mut self, queue: &str, epoch: u64) -> Result<(), WitnessError> {
        if !self.has(queue, Fact::Used).await? {
            return Ok(());
        }
        let mut expected = self.store.expected_witness(queue).await?;
        loop {
            // The witness may also name Redis's latest `commit`, or a token of an export that was `imported`.
            // With `is_excused`, a loss has been accepted since the witness was written, so it proves
            // nothing.
            let ExpectedWitness { positions, commit, imported, is_excused, .. } = &expected;
            let candidates = positions.iter().chain([commit]).chain(imported).copied();
            if *is_excused || self.has_any(queue, candidates.collect()).await? {
                return Ok(());
            }
            // Another replica may have replaced the token since it was read.
            let again = self.store.expected_witness(queue).await?;
            if again.positions == expected.positions && !again.is_excused {
                let has_state = self.has(queue, Fact::HeldState).await?;
                return Ok(self.store.note_loss(epoch, has_state).await?);
            }
            expected = again;
        }
    }

    /// Ends a loss if an export has been imported that has every commit which is known to have been made.
    async fn accept_whole_import(&mut self, epoch: u64) -> Result<(), WitnessError> {
        for queue in &self.shared.clone().witness.queues {
            let ExpectedWitness { imported, lost_commit, .. } =
                self.store.expected_witness(queue).await?;
            // `lost_commit` is the token of the latest commit that Redis is known to have lost, or 0.
            let covers_lost_commit = imported.iter().any(|&token| token >= lost_commit);
            if !covers_lost_commit || !self.has_any(queue, imported).await? {
                return Ok(());
            }
        }
        Ok(self.store.accept_loss(Some(epoch)).await.map(drop)?)
    }

    async fn write(
        &mut self,
        queue: &str,
        durability: &Durability,
        is_urgent: bool,
    ) -> Result<(), WitnessError> {
        let is_ordered = self.shared.witness.ordered_queues.iter().any(|name| name == queue);
        let (epoch, has_state) = (durability.epoch(), durability.has_state());
        // Redis gives the token to write, and then those that it replaces. It gives none if no write is due,
        // and an urgent write is always due.
        let tokens = self.store.begin_witness(queue, epoch, is_ordered, is_urgent).await?;
        let Some((&token, replaced)) = tokens.split_first() else { return Ok(()) };
        let lasting = [Fact::Used, Fact::HeldState].into_iter().take(1 + usize::from(has_state));
        for fact in [Fact::Commit(token)].into_iter().chain(lasting) {
            let name = self.name_of(fact);
            self.exchanges().await?.add(queue, &name).await?;
        }
        for &old in replaced {
            let name = self.name_of(Fact::Commit(old));
            self.exchanges().await?.remove(queue, &name).await?;
        }
        Ok(self.store.end_witness(queue, token).await?)
    }

    async fn has(&mut self, queue: &str, fact: Fact) -> Result<bool, BrokerError> {
        let name = self.name_of(fact);
        self.exchanges().await?.has(queue, &name).await
    }

    async fn has_any(&mut self, queue: &str, tokens: Vec<u64>) -> Result<bool, BrokerError> {
        // The token 0 stands for no commit.
        for token in tokens.into_iter().filter(|&token| token > 0) {
            if self.has(queue, Fact::Commit(token)).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The name of a fact's exchange is a short digest, as the queue's name leaves little room.
    fn name_of(&self, fact: Fact) -> String {
        let fact = match fact {
            Fact::Used => "used".to_owned(),
            Fact::HeldState => "state".to_owned(),
            Fact::Commit(token) => token.to_string(),
        };
        digest(&[self.shared.config().namespace.as_bytes(), fact.as_bytes()])[..FACT_LENGTH]
            .to_owned()
    }

    async fn exchanges(&mut self) -> Result<&WitnessExchanges, BrokerError> {
        let exchanges = match self.exchanges.take().filter(WitnessExchanges::is_connected) {
            Some(exchanges) => exchanges,
            None => self.shared.broker.witness_exchanges().await?,
        };
        Ok(self.exchanges.insert(exchanges))
    }
}
