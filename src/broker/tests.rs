//! What only a real broker can show. `scripts/test` starts one.

use std::ops::Range;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Broker, Consumer, NewJob};
use crate::config::Config;

/// A broker whose config has one job on a new queue, and the name of that queue.
fn broker_with(url_query: &str) -> (Broker, String) {
    let url = std::env::var("LEASEHOLD_TEST_AMQP_URL").expect("run this through scripts/test");
    let queue = format!("broker-{:x}", fastrand::u64(..));
    let config = format!("amqp.url = '{url}{url_query}'\njobs.work.queue = '{queue}'");
    (Broker::new(&Config::from_toml(&config).unwrap()), queue)
}

/// A new quorum queue, whose messages are numbers.
struct Numbers {
    broker: Broker,
    queue: String,
}

impl Numbers {
    async fn open() -> (Self, Consumer) {
        let (broker, queue) = broker_with("");
        let consumer = broker.consumer(&queue).await.unwrap();
        (Self { broker, queue }, consumer)
    }

    async fn publish(&self, numbers: Range<usize>) {
        let numbers: Vec<_> = numbers.map(|number| number.to_string()).collect();
        let jobs: Vec<_> = numbers.iter().map(|it| NewJob::new("work", it, it)).collect();
        self.broker.enqueue(&self.queue, &jobs, Duration::ZERO).await.unwrap();
    }
}

async fn expect(consumer: &mut Consumer, number: usize) {
    let next = timeout(Duration::from_secs(60), consumer.next());
    let delivery = next.await.expect("the test is stuck").unwrap();
    assert_eq!(String::from_utf8_lossy(&delivery.message().body), number.to_string());
    delivery.ack();
}

#[tokio::test]
async fn deliveries_keep_their_order_while_the_window_changes_under_them() {
    const COUNT: usize = 3000;
    let (numbers, mut consumer) = Numbers::open().await;

    let publishing = async {
        for first in (0..COUNT).step_by(50) {
            numbers.publish(first..first + 50).await;
        }
    };
    let consuming = async {
        for number in 0..COUNT {
            if number % 100 == 0 {
                consumer.set_window(if number % 200 == 0 { 1000 } else { 20 }).await.unwrap();
            }
            expect(&mut consumer, number).await;
        }
    };
    tokio::join!(publishing, consuming);
}

/// They come back when a consumer leaves, and when a window shrinks just as a burst comes.
#[tokio::test]
async fn deliveries_that_came_back_keep_their_order_while_the_window_changes() {
    const COUNT: usize = 2000;
    let (numbers, mut leaving) = Numbers::open().await;
    numbers.publish(0..COUNT).await;
    leaving.set_window(COUNT as u16).await.unwrap();
    let first = leaving.next().await.unwrap();
    leaving.close().await;
    drop(first);

    let mut consumer = numbers.broker.consumer(&numbers.queue).await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..COUNT {
        if number % 10 == 0 {
            // So that the change meets the last acks at every point of their way.
            sleep(Duration::from_millis(random.u64(..4))).await;
            consumer.set_window(random.u16(2..12)).await.unwrap();
        }
        expect(&mut consumer, number).await;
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
