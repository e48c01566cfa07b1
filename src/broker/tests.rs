//! Tests that need a real RabbitMQ, which `scripts/test` starts.

use std::ops::Range;
use std::time::Duration;

use tokio::time::timeout;

use super::{Broker, Consumer, Delivery, NewJob};
use crate::config::Config;

/// Returns a broker whose config has one job on a new queue, and the name of that queue.
fn broker_with(url_query: &str) -> (Broker, String) {
    let url = std::env::var("LEASEHOLD_TEST_AMQP_URL").expect("run this through scripts/test");
    let queue = format!("broker-{:x}", fastrand::u64(..));
    let config = format!("amqp.url = '{url}{url_query}'\njobs.work.queue = '{queue}'");
    (Broker::new(&Config::from_toml(&config).unwrap()), queue)
}

/// A new quorum queue, whose messages are numbers.
struct NumberQueue {
    broker: Broker,
    queue: String,
}

impl NumberQueue {
    async fn open() -> (Self, Consumer) {
        let (broker, queue) = broker_with("");
        let consumer = broker.consumer(&queue).await.unwrap();
        (Self { broker, queue }, consumer)
    }

    async fn publish(&self, numbers: Range<usize>) {
        let numbers: Vec<_> = numbers.map(|number| number.to_string()).collect();
        let jobs: Vec<_> = numbers
            .iter()
            .map(|number| NewJob { job: "work", id: number, payload: number, ..NewJob::default() })
            .collect();
        self.broker.enqueue(&self.queue, &jobs, Duration::ZERO).await.unwrap();
    }
}

async fn ack_expected(consumer: &mut Consumer, number: usize) {
    let next = timeout(Duration::from_secs(60), consumer.next());
    let delivery = next.await.expect("the test is stuck").unwrap();
    assert_eq!(String::from_utf8_lossy(&delivery.message().body), number.to_string());
    delivery.ack();
}

#[tokio::test]
async fn deliveries_keep_their_order_while_the_window_widens_under_them() {
    const COUNT: usize = 3000;
    let (numbers, mut consumer) = NumberQueue::open().await;

    let publishing = async {
        for first in (0..COUNT).step_by(50) {
            numbers.publish(first..first + 50).await;
        }
    };
    let consuming = async {
        for number in 0..COUNT {
            if number % 100 == 0 {
                consumer.set_window(20 + number / 3).await.unwrap();
            }
            ack_expected(&mut consumer, number).await;
        }
    };
    tokio::join!(publishing, consuming);
}

/// Acks in any order leave each subscription of a grown window with deliveries from all over it.
#[tokio::test]
async fn a_window_that_has_grown_hands_its_deliveries_back_in_their_order() {
    const WINDOW: usize = 128;
    let (numbers, mut consumer) = NumberQueue::open().await;
    numbers.publish(0..4 * WINDOW).await;
    consumer.draining_channels().set_keeps_order(true);
    for window in [16, 32, 64, WINDOW] {
        consumer.set_window(window).await.unwrap();
    }
    let (mut random, mut held) = (fastrand::Rng::with_seed(1), Vec::new());
    for number in 0..3 * WINDOW {
        if held.len() == WINDOW {
            let (_, delivery): (usize, Delivery) = held.remove(random.usize(..WINDOW));
            delivery.ack();
        }
        held.push((number, consumer.next().await.unwrap()));
    }

    consumer.set_window(0).await.unwrap();
    let handed_back: Vec<_> = held.into_iter().map(|(number, _)| number).collect();
    consumer.draining_channels().wait_until_handed_back().await;

    consumer.set_window(WINDOW).await.unwrap();
    for number in handed_back.into_iter().chain(3 * WINDOW..4 * WINDOW) {
        ack_expected(&mut consumer, number).await;
    }
}

/// The broker answers a look-up of a missing name by closing its channel. A connection uses each channel
/// number again, and that old answer must not pass for the new channel's.
#[tokio::test]
async fn a_missing_exchange_does_not_make_a_later_look_up_miss() {
    const CHANNELS: usize = 32;
    let (broker, queue) = broker_with(&format!("?channel_max={CHANNELS}"));
    let witness = broker.witness_exchanges().await.unwrap();
    witness.add(&queue, "present").await.unwrap();

    for _ in 0..2 * CHANNELS {
        assert!(!witness.has(&queue, "absent").await.unwrap());
        assert!(witness.has(&queue, "present").await.unwrap());
    }
}

/// If the refusal of a look-up closed another channel, a publish would be sent twice or an ack lost.
#[tokio::test]
async fn a_missing_queue_touches_no_publish_and_no_ack() {
    const COUNT: usize = 300;
    let (broker, queue) = broker_with("?channel_max=64");
    let mut consumer = broker.consumer(&queue).await.unwrap();
    consumer.set_window(8).await.unwrap();
    let connection = consumer.connection.clone();
    let numbers = NumberQueue { broker, queue };

    for number in 0..COUNT {
        // `depth` looks on the publisher's connection for delay queues that do not exist.
        let (depth, counts, ()) = tokio::join!(
            numbers.broker.depth(&numbers.queue, number % 10 == 0),
            super::queues::topology::look_up(&connection, "absent"),
            numbers.publish(number..number + 1),
        );
        assert_eq!((depth.unwrap().delayed, counts.unwrap().is_none()), (0, true));
        ack_expected(&mut consumer, number).await;
    }
    consumer.close().await;
    assert_eq!(numbers.broker.depth(&numbers.queue, false).await.unwrap().ready, 0);
}
