//! Becoming a queue's sequencer. A lease in Redis picks the replica. Only the broker can say that the
//! previous sequencer is gone, and has given back the messages that it held.
//!
//! An *epoch* here is that of the queue's places. A new one begins when Redis may have lost some of them, and
//! 0 means that none has been seen yet.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::context::SequencerContext;
use super::held_messages::TICK;
use super::sequencer::{Sequencer, SequencerError};
use super::windows::SequencerWindows;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, OtherConsumers, SequencerConsumers};
use crate::config::Prefetch;
use crate::store::{LeaseReply, SequencerRole, TurnNotices};
use crate::worker::event::Events;
use crate::worker::shared::Shared;

/// How far the sequencer reads ahead, unless the queue has a `prefetch`.
const WINDOW: usize = 1024;
/// A consumer that is still counted this long after its connection has gone is on a node that is down.
/// The queue has taken back its deliveries by then.
const DEAD_CONSUMER_WAIT: Duration = Duration::from_secs(2);
/// A wait for other consumers that is longer than this is worth a line in the log.
const LONG_WAIT: Duration = Duration::from_secs(5);

/// Competes for the queue's lease, and is its sequencer whenever it has it. This ends when the worker
/// drains.
pub(in crate::worker) async fn keep_sequencing(shared: Arc<Shared>, queue: usize, events: Events) {
    let (Some(store), name) = (&shared.store, &shared.queues[queue]) else { return };
    let Some(metrics) = shared.metrics.queues[name].order.clone() else { return };
    let (sequencing, mut turns) = store.sequencing(name);
    let priority_warning = Once::new();
    let epoch = AtomicU64::new(0);
    let widest = match shared.config().queues[name].prefetch {
        Prefetch::Auto => WINDOW,
        Prefetch::Fixed(size) => size.into(),
    };
    let context = SequencerContext {
        shared: shared.clone(),
        queue,
        events,
        sequencing,
        metrics,
        priority_warning,
        epoch,
        windows: SequencerWindows::new(widest, shared.config().held_bytes_share(name)).into(),
    };
    let mut backoff = Backoff::reconnecting();
    while shared.draining.run_until_cancelled(await_lease(&context)).await.is_some() {
        let began = Instant::now();
        let mut ended = run_term(&context, &mut turns).await;
        // The windows on the waiting and parked jobs follow the size of the message bodies. To change one takes a
        // new connection, and so a new term, but the lease is kept.
        while let Err(SequencerError::WindowChanged) = ended {
            ended = run_term(&context, &mut turns).await;
        }
        if let Err(error @ SequencerError::Broker(_)) = &ended {
            context.status().note_failure(error.to_string());
        }
        context.metrics.is_sequencer.set(0);
        let _ = timeout(TICK, context.sequencing.resign()).await;
        backoff.reset_after(began.elapsed());
        match ended {
            Err(error @ SequencerError::Deposed) => info!(queue = name, "{error}"),
            Err(error) if backoff.is_worth_a_warning() || began.elapsed() >= LONG_WAIT => {
                warn!(queue = name, "cannot be its sequencer: {error}")
            }
            _ => {}
        }
        shared.draining.run_until_cancelled(sleep(backoff.next())).await;
    }
}

/// `others` is the number of the queue's other consumers, if they have been counted. Redis begins a term only
/// if it is `Some(0)`. The error is `Deposed` if another replica has the lease, or if the queue must wait
/// because Redis has lost data.
async fn take_or_renew_lease(
    context: &SequencerContext,
    others: Option<u32>,
) -> Result<LeaseReply, SequencerError> {
    let known_epoch = context.epoch.load(Ordering::Relaxed);
    let lease_reply = context.sequencing.lead(context.lease(), others, known_epoch).await?;
    if context.waits_for_data() {
        return Err(SequencerError::Deposed);
    }
    context.update_metrics(&lease_reply.summary);
    if let Some(epoch) = lease_reply.summary.epoch.filter(|&epoch| epoch > known_epoch) {
        context.epoch.store(epoch, Ordering::Relaxed);
        if known_epoch > 0 {
            warn!(
                queue = context.name(),
                "Redis may have lost writes, so the jobs that were under way may run out of order"
            );
        }
    }
    if lease_reply.is == SequencerRole::Following {
        context.status().clear_failure();
        return Err(SequencerError::Deposed);
    }
    Ok(lease_reply)
}

async fn await_lease(context: &SequencerContext) {
    while context.waits_for_data() || take_or_renew_lease(context, None).await.is_err() {
        sleep(TICK).await;
    }
}

/// Renews the lease while `work` goes on. Returns `None` if the worker drains first.
async fn with_lease<T, E: Into<SequencerError>>(
    context: &SequencerContext,
    work: impl Future<Output = Result<T, E>>,
) -> Result<Option<T>, SequencerError> {
    let renewing = async {
        loop {
            sleep(TICK).await;
            take_or_renew_lease(context, None).await?;
        }
    };
    tokio::select! {
        done = work => done.map(Some).map_err(Into::into),
        lost = renewing => lost,
        () = context.shared.draining.cancelled() => Ok(None),
    }
}

/// Connects, waits for the previous sequencer to go, and runs one term.
async fn run_term(
    context: &SequencerContext,
    turns: &mut TurnNotices,
) -> Result<(), SequencerError> {
    let opening = async {
        // During an alarm a sequencer could forward nothing. The messages that it took would go back to the queue
        // when its term ended, each one delivery nearer to its delivery limit. So no term begins then.
        while context.shared.broker.is_blocked() {
            context.status().note_failure(BrokerError::Blocked.to_string());
            sleep(TICK).await;
        }
        context.shared.broker.sequencer_consumers(context.name()).await
    };
    let Some(mut consumers) = with_lease(context, opening).await? else { return Ok(()) };
    let mut sequencer = None;
    let ended = async {
        let Some((lease_reply, others)) = await_others(context, &mut consumers).await? else {
            return Ok(());
        };
        let subscribing = consumers.subscribe(|source| context.windows.lock().of(source));
        let Some(windows) = with_lease(context, subscribing).await? else { return Ok(()) };
        info!(queue = context.name(), "this replica is the sequencer");
        context.metrics.is_sequencer.set(1);
        let follows_dead_node = others.dead > 0;
        let sequencer =
            sequencer.insert(Sequencer::new(context, lease_reply, &windows, follows_dead_node));
        sequencer.run(&mut consumers, turns).await
    };
    let ended = ended.await;
    // The connection closes first, which returns all held messages in their order. Dropping the sequencer before
    // that would hand them back one by one, in no order.
    consumers.close().await;
    drop(sequencer);
    ended
}

/// Begins a term once no live consumer is left on the queue. A *dead* consumer is that of a sequencer whose
/// connection is gone, and which the broker still counts. Returns `None` if the worker drains first.
async fn await_others(
    context: &SequencerContext,
    consumers: &mut SequencerConsumers,
) -> Result<Option<(LeaseReply, OtherConsumers)>, SequencerError> {
    let (mut warn_at, mut alone_since) = (Some(Instant::now() + LONG_WAIT), None);
    while let Some(counted) = with_lease(context, consumers.count_others()).await? {
        context.status().clear_failure();
        alone_since = (counted.live == 0).then(|| alone_since.unwrap_or_else(Instant::now));
        let are_dead = alone_since.is_some_and(|since| since.elapsed() >= DEAD_CONSUMER_WAIT);
        let others = counted.live + if are_dead { 0 } else { counted.dead };
        let lease_reply = take_or_renew_lease(context, Some(others)).await?;
        match lease_reply.is {
            SequencerRole::Leading => return Ok(Some((lease_reply, counted))),
            // Each call removes some more of the places of an earlier epoch.
            SequencerRole::Clearing => continue,
            SequencerRole::Waiting | SequencerRole::Following => sleep(TICK / 2).await,
        }
        if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
            warn!(
                queue = context.name(),
                others, "the sequencer begins once the queue's other consumers have gone"
            );
        }
    }
    Ok(None)
}
