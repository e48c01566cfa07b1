//! Delays that wait in the broker, with no plugin and no daemon.
//!
//! Rung `n` of a queue's ladder is a topic exchange and a queue whose messages expire after
//! 100 ms x 2^n, both named `<queue>.delay.<ms>`. A message's routing key spells its delay in
//! binary, lowest bit first. At each rung a 1 sends it through the queue and a 0 past it, and
//! below the lowest rung is the work queue. All messages in one queue wait equally long, so none
//! holds up another. Rungs are declared from the bottom up, as longer delays need them.
//!
//! The ladder is always one rung higher than its longest delay. RabbitMQ writes down that a quorum
//! queue exists only some moments after declaring it, or when it declares the next. A broker that
//! crashes before then starts that queue empty, though it has confirmed messages for it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use lapin::options::{ExchangeBindOptions, ExchangeDeclareOptions, QueueBindOptions};
use lapin::types::FieldTable;
use lapin::{Connection, ExchangeKind};
use tokio::time::Instant;

use super::publisher::Publisher;
use super::topology::{at_least_once, declare, look_up};
use super::values::{self, integer, long, short};
use super::{BrokerError, Queue, in_time};
use crate::job::MAX_DELAY;

const STEP_MS: u64 = 100;
/// A delay is rounded up to this many significant bits: at most 3.2% late, through at most six queues.
const PRECISION: u32 = 6;

#[derive(Default)]
pub(super) struct Ladder {
    /// How many rungs this process has declared.
    built: AtomicU32,
    /// How many are known to have existed.
    height: AtomicU32,
    building: tokio::sync::Mutex<()>,
}

impl Ladder {
    /// Has the next delay declare its rungs again.
    pub fn forget(&self) {
        self.built.store(0, Ordering::Relaxed);
    }
}

/// A delay in steps, never shorter than asked.
fn steps(delay: Duration) -> u64 {
    let exact = delay.min(MAX_DELAY).as_micros().div_ceil(u128::from(STEP_MS) * 1000) as u64;
    exact.next_multiple_of(1 << rungs(exact).saturating_sub(PRECISION))
}

fn rungs(steps: u64) -> u32 {
    u64::BITS - steps.leading_zeros()
}

fn routing_key(steps: u64) -> String {
    (0..rungs(steps))
        .map(|rung| if steps >> rung & 1 == 1 { "1" } else { "0" })
        .collect::<Vec<_>>()
        .join(".")
}

impl Queue {
    fn rung_name(&self, rung: u32) -> String {
        format!("{}.delay.{}", self.name, STEP_MS << rung)
    }

    /// The exchange and routing key that bring a message to this queue at `due`.
    pub(super) async fn route(
        &self,
        publisher: &Publisher,
        due: Instant,
    ) -> Result<(String, String), BrokerError> {
        loop {
            // Declaring takes time, which counts towards the delay.
            let steps = steps(due.saturating_duration_since(Instant::now()));
            match rungs(steps) {
                0 => return Ok((String::new(), self.name.clone())),
                needed if needed < self.ladder.built.load(Ordering::Relaxed) => {
                    return Ok((self.rung_name(needed - 1), routing_key(steps)));
                }
                needed => self.build_next(&*publisher.connection().await?, needed + 1).await?,
            }
        }
    }

    /// One rung at a time, so that a short delay does not wait while a long one is prepared for.
    async fn build_next(&self, connection: &Connection, needed: u32) -> Result<(), BrokerError> {
        let _building = self.ladder.building.lock().await;
        let rung = self.ladder.built.load(Ordering::Relaxed);
        if rung < needed {
            self.declare_rung(connection, rung).await?;
            // This fails only if the ladder was forgotten meanwhile, and it must then stay so.
            let _ = self.ladder.built.compare_exchange(
                rung,
                rung + 1,
                Ordering::Relaxed,
                Ordering::Relaxed,
            );
            self.ladder.height.fetch_max(rung + 1, Ordering::Relaxed);
        }
        Ok(())
    }

    async fn declare_rung(&self, connection: &Connection, rung: u32) -> Result<(), BrokerError> {
        let name = self.rung_name(rung);
        let below = rung.checked_sub(1).map(|below| self.rung_name(below));
        let mut arguments = Vec::from(at_least_once());
        arguments.push(("x-message-ttl", integer(STEP_MS << rung)));
        arguments.push(("x-dead-letter-exchange", long(below.as_deref().unwrap_or_default())));
        arguments.extend(below.is_none().then(|| ("x-dead-letter-routing-key", long(&self.name))));
        declare(connection, &name, values::table(arguments)).await?;

        let pattern = |bit: char| short(&format!("{}{bit}.#", "*.".repeat(rung as usize)));
        let (none, bind) = (FieldTable::default, QueueBindOptions::default());
        in_time(async {
            let channel = connection.create_channel().await?;
            let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
            channel.exchange_declare(short(&name), ExchangeKind::Topic, durable, none()).await?;
            channel.queue_bind(short(&name), short(&name), pattern('1'), bind, none()).await?;
            match below {
                Some(below) => {
                    channel
                        .exchange_bind(
                            short(&below),
                            short(&name),
                            pattern('0'),
                            ExchangeBindOptions::default(),
                            none(),
                        )
                        .await
                }
                None => {
                    channel
                        .queue_bind(short(&self.name), short(&name), pattern('0'), bind, none())
                        .await
                }
            }
        })
        .await
    }

    /// Looks above the known rungs for those that other processes have declared.
    async fn find_height(&self, connection: &Connection) -> Result<(), BrokerError> {
        let channel = in_time(connection.create_channel()).await?;
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        for rung in self.ladder.height.load(Ordering::Relaxed)..=rungs(steps(MAX_DELAY)) {
            let name = short(&self.rung_name(rung));
            match in_time(channel.exchange_declare(
                name,
                ExchangeKind::Topic,
                passive,
                FieldTable::default(),
            ))
            .await
            {
                Err(error) if error.is_not_found() => break,
                found => found?,
            }
            self.ladder.height.fetch_max(rung + 1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Declares again every rung that there has been. Messages above a gap wait until it is closed.
    pub(super) async fn rebuild_ladder(&self, connection: &Connection) -> Result<(), BrokerError> {
        self.find_height(connection).await?;
        self.ladder.forget();
        let height = self.ladder.height.load(Ordering::Relaxed);
        while self.ladder.built.load(Ordering::Relaxed) < height {
            self.build_next(connection, height).await?;
        }
        Ok(())
    }

    pub(super) async fn count_delayed(
        &self,
        connection: &Connection,
        thorough: bool,
    ) -> Result<u64, BrokerError> {
        if thorough {
            self.find_height(connection).await?;
        }
        let mut delayed = 0;
        for rung in 0..self.ladder.height.load(Ordering::Relaxed) {
            match look_up(connection, &self.rung_name(rung)).await? {
                Some(queue) => delayed += u64::from(queue.message_count()),
                None => self.rebuild_ladder(connection).await?,
            }
        }
        Ok(delayed)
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
