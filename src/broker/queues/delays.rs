//! Delay queues, in which messages wait with no broker plugin and no running replica.
//!
//! Level `n` of a work queue's delays is a topic exchange and a queue whose messages expire after
//! 100 ms x 2^n, both named `<queue>.delay.<ms>`. A message's routing key spells its delay in
//! binary, lowest bit first. At each level a 1 sends it through the queue and a 0 past it, and
//! below the lowest level is the work queue. All messages in one queue wait equally long, so none
//! holds up another. Levels are declared from the bottom up, as longer delays need them.
//!
//! There is always one level above the longest delay. RabbitMQ writes down that a quorum queue
//! exists only some moments after declaring it, or when it declares the next. A broker that
//! crashes before then starts that queue empty, though it has confirmed messages for it.
//!
//! A message can come out early: a policy may shorten its wait or replace its routing key, and a
//! limit on queues may leave us too few levels. Its consumer then delays it again for the rest.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{error, warn};

use super::topology::{
    Arguments, BindingTarget, arguments, at_least_once_arguments, bind, declare, declare_exchange,
    has_exchange, look_up,
};
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::broker::publish::publisher::Publisher;
use crate::job::MAX_DELAY;

/// The delay of the lowest level, in milliseconds. Every delay is a whole number of these steps.
const STEP_MS: u64 = 100;
/// A delay is rounded up to this many significant bits: at most 3.2% late, through at most six queues.
const PRECISION: u32 = 6;
/// How long we make do with the levels that there are, once the broker has refused another.
const QUEUE_LIMIT_PAUSE: Duration = Duration::from_secs(3);

pub(crate) struct DelayQueues {
    queue: String,
    /// How many levels this process has declared.
    declared: AtomicU32,
    /// How many levels are known to have existed, whichever process declared them.
    known: AtomicU32,
    /// This lock is held while a level is declared.
    declaring: tokio::sync::Mutex<()>,
    last_declared: parking_lot::Mutex<Instant>,
    last_refused: parking_lot::Mutex<Option<Instant>>,
    /// About how long a level lasts, if a policy's `expires` deletes them. It is set once a level
    /// has vanished.
    pub lifetime: watch::Sender<Option<Duration>>,
}

/// Converts a delay to steps, rounding up.
fn steps(delay: Duration) -> u64 {
    let exact = delay.min(MAX_DELAY).as_micros().div_ceil(u128::from(STEP_MS) * 1000) as u64;
    exact.next_multiple_of(1 << levels(exact).saturating_sub(PRECISION))
}

/// How many levels a delay of this many steps needs.
fn levels(steps: u64) -> u32 {
    u64::BITS - steps.leading_zeros()
}

fn routing_key(steps: u64) -> String {
    (0..levels(steps))
        .map(|level| if steps >> level & 1 == 1 { "1" } else { "0" })
        .collect::<Vec<_>>()
        .join(".")
}

/// The prefix of the names of all of a work queue's delay queues and exchanges.
pub(crate) fn delay_prefix(queue: &str) -> String {
    format!("{queue}.delay.")
}

fn level_name(queue: &str, level: u32) -> String {
    format!("{}{}", delay_prefix(queue), STEP_MS << level)
}

/// The delay queues that are declared for delays of up to `longest`.
pub(crate) fn delay_queue_names(queue: &str, longest: Duration) -> Vec<String> {
    (0..=levels(steps(longest))).map(|level| level_name(queue, level)).collect()
}

/// The two exchanges that bring back a message whose routing key no longer spells a delay.
pub(crate) fn fallback_exchange_names(queue: &str) -> [String; 2] {
    ["filter", "return"].map(|name| delay_prefix(queue) + name)
}

async fn declare_durable(
    connection: &Connection,
    exchange: &str,
    kind: ExchangeKind,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    declare_exchange(connection, exchange, kind, durable, arguments).await
}

impl DelayQueues {
    pub fn new(queue: &str) -> Self {
        Self {
            queue: queue.to_owned(),
            declared: AtomicU32::new(0),
            known: AtomicU32::new(0),
            declaring: Default::default(),
            last_declared: Instant::now().into(),
            last_refused: None.into(),
            lifetime: watch::Sender::new(None),
        }
    }

    /// Forgets which levels are declared, so that the next delay declares them again.
    pub fn forget(&self) {
        self.declared.store(0, Ordering::Relaxed);
    }

    pub fn known_queues(&self) -> impl DoubleEndedIterator<Item = String> {
        (0..self.known.load(Ordering::Relaxed)).map(|level| level_name(&self.queue, level))
    }

    /// Finds all of the delay queues, in the order in which a message passes them.
    pub async fn queues(&self, connection: &Connection) -> Result<Vec<String>, BrokerError> {
        self.find_levels(connection).await?;
        Ok(self.known_queues().rev().collect())
    }

    /// The exchange and routing key that bring a message to the work queue at `due`.
    pub async fn route(
        &self,
        publisher: &Publisher,
        due: Instant,
    ) -> Result<(String, String), BrokerError> {
        let through = |steps| (level_name(&self.queue, levels(steps) - 1), routing_key(steps));
        loop {
            // Declaring takes time, which counts towards the delay.
            let steps = steps(due.saturating_duration_since(Instant::now()));
            let declared = self.declared.load(Ordering::Relaxed);
            match levels(steps) {
                // The message is due, so the default exchange takes it straight to the work queue.
                0 => return Ok((String::new(), self.queue.clone())),
                needed if needed < declared => return Ok(through(steps)),
                // The broker allows no more queues, so the message waits no longer than the highest level does.
                _ if self.is_at_queue_limit() => {
                    let highest = declared.checked_sub(1).ok_or(BrokerError::NoRoomForDelays)?;
                    return Ok(through(steps.min(1 << highest)));
                }
                needed => Box::pin(self.declare_or_note_limit(publisher, needed + 1)).await?,
            }
        }
    }

    async fn declare_or_note_limit(
        &self,
        publisher: &Publisher,
        needed: u32,
    ) -> Result<(), BrokerError> {
        match self.declare_next(&*publisher.connection().await?, needed).await {
            Err(error) if error.is_queue_limit() => {
                if self.last_refused.lock().replace(Instant::now()).is_none() {
                    warn!(queue = self.queue, "it has too few delay queues: {error}");
                }
                Ok(())
            }
            declared => declared,
        }
    }

    fn is_at_queue_limit(&self) -> bool {
        self.last_refused.lock().is_some_and(|refused| refused.elapsed() < QUEUE_LIMIT_PAUSE)
    }

    /// Declares the next level, if fewer than `needed` are declared. The lock is held for one level
    /// at a time, so that a short delay does not wait for all the levels of a long one.
    async fn declare_next(&self, connection: &Connection, needed: u32) -> Result<(), BrokerError> {
        let _declaring = self.declaring.lock().await;
        let level = self.declared.load(Ordering::Relaxed);
        if level >= needed {
            return Ok(());
        }
        self.declare_level(connection, level).await?;
        *self.last_declared.lock() = Instant::now();
        // This fails only if the levels were forgotten meanwhile, and they must then stay so.
        let _ =
            self.declared.compare_exchange(level, level + 1, Ordering::Relaxed, Ordering::Relaxed);
        self.known.fetch_max(level + 1, Ordering::Relaxed);
        Ok(())
    }

    async fn declare_level(&self, connection: &Connection, level: u32) -> Result<(), BrokerError> {
        let name = level_name(&self.queue, level);
        let below = level.checked_sub(1).map(|below| level_name(&self.queue, below));
        let mut settings = at_least_once_arguments();
        settings.extend(arguments([
            ("x-message-ttl", json!(STEP_MS << level)),
            ("x-dead-letter-exchange", json!(below.as_deref().unwrap_or_default())),
        ]));
        if below.is_none() {
            settings.insert("x-dead-letter-routing-key".to_owned(), json!(self.queue));
        }
        declare(connection, &name, &settings).await?;
        declare_durable(connection, &name, ExchangeKind::Topic, &Arguments::new()).await?;

        let pattern = |bit: char| format!("{}{bit}.#", "*.".repeat(level as usize));
        bind(connection, &name, &pattern('1'), BindingTarget::Queue(&name)).await?;
        let next =
            below.as_deref().map_or(BindingTarget::Queue(&self.queue), BindingTarget::Exchange);
        bind(connection, &name, &pattern('0'), next).await?;
        match self.declare_fallback_route(connection, level).await {
            // Delays work without that route, so permissions that name only the levels are enough.
            Err(error) if error.is_access_refused() => Ok(()),
            declared => declared,
        }
    }

    /// Declares the route to the work queue for a message whose routing key no longer spells a delay.
    ///
    /// A policy's `dead-letter-routing-key` replaces a message's key, which then matches no
    /// binding. A topic cannot say "any other key", and a level that exists cannot gain an
    /// alternate exchange. So each level also sends everything to a filter exchange that has one.
    /// There a delay's key matches a binding that leads nowhere, and any other key goes to the work
    /// queue.
    async fn declare_fallback_route(
        &self,
        connection: &Connection,
        level: u32,
    ) -> Result<(), BrokerError> {
        let [filter, back] = fallback_exchange_names(&self.queue);
        if level == 0 {
            declare_durable(connection, &back, ExchangeKind::Fanout, &Arguments::new()).await?;
            bind(connection, &back, "", BindingTarget::Queue(&self.queue)).await?;
            let alternate = arguments([("alternate-exchange", json!(back))]);
            declare_durable(connection, &filter, ExchangeKind::Topic, &alternate).await?;
            for delay in ["0.#", "1.#"] {
                bind(connection, &filter, delay, BindingTarget::Exchange(&filter)).await?;
            }
        }
        bind(connection, &level_name(&self.queue, level), "#", BindingTarget::Exchange(&filter))
            .await
    }

    /// Looks above the known levels for those that other processes have declared.
    async fn find_levels(&self, connection: &Connection) -> Result<(), BrokerError> {
        for level in self.known.load(Ordering::Relaxed)..=levels(steps(MAX_DELAY)) {
            if !has_exchange(connection, &level_name(&self.queue, level)).await? {
                break;
            }
            self.known.fetch_max(level + 1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Declares again every level that has existed. Messages above a missing level wait until it is back.
    pub async fn redeclare(&self, connection: &Connection) -> Result<(), BrokerError> {
        self.find_levels(connection).await?;
        self.forget();
        let known = self.known.load(Ordering::Relaxed);
        while self.declared.load(Ordering::Relaxed) < known {
            self.declare_next(connection, known).await?;
        }
        Ok(())
    }

    /// Counts the delayed messages, and declares any missing level again. A level is unknown if only other processes
    /// have declared it.
    pub async fn count(
        &self,
        connection: &Connection,
        find_unknown_delay_queues: bool,
    ) -> Result<u64, BrokerError> {
        if find_unknown_delay_queues {
            self.find_levels(connection).await?;
        }
        let mut delayed = 0;
        for name in self.known_queues() {
            match look_up(connection, &name).await? {
                Some(counts) => delayed += u64::from(counts.ready),
                None => {
                    self.note_vanished(&name);
                    self.redeclare(connection).await?;
                }
            }
        }
        Ok(delayed)
    }

    /// Logs the loss of a level, and estimates `lifetime`. A loss is seen late, so the estimate is
    /// half of the time that the level lasted, and halves again at each further loss.
    fn note_vanished(&self, name: &str) {
        if self.declared.load(Ordering::Relaxed) == 0 {
            return;
        }
        error!(
            queue = self.queue,
            "the delay queue {name:?} has vanished, with any jobs in it; unless somebody deleted \
             it, a policy has `expires`; run: leasehold doctor"
        );
        let lasted = self.last_declared.lock().elapsed();
        self.lifetime.send_modify(|lifetime| {
            *lifetime = Some(lifetime.map_or(lasted, |earlier| lasted.min(earlier)) / 2);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_is_never_early_and_barely_late() {
        let mut delay = Duration::from_millis(1);
        while delay <= MAX_DELAY {
            let waited = Duration::from_millis(steps(delay) * STEP_MS);
            assert!(waited >= delay, "{delay:?}");
            assert!(
                waited - delay <= Duration::from_millis(STEP_MS).max(delay.mul_f64(0.032)),
                "{delay:?}"
            );
            assert!(steps(delay).count_ones() <= PRECISION);
            delay = delay.mul_f64(1.003);
        }
    }

    #[test]
    fn the_routing_key_spells_the_steps_from_the_lowest_bit() {
        assert_eq!(routing_key(steps(Duration::from_millis(1300))), "1.0.1.1");
    }
}
