//! The least that a worker can do. These renew no lease, retry nothing and remember no id.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bench_probe::{Probe, Work};
use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicPublishOptions, BasicQosOptions,
    ConfirmSelectOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, Script};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

const ACK_EVERY: u64 = 250;
const ACK_WITHIN: Duration = Duration::from_millis(10);
const COPY_PREFETCH: u16 = 2000;
const LOCK_POLL: Duration = Duration::from_millis(1);

static ACQUIRE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if not redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', 10000) then return false end
         return redis.call('GET', KEYS[2]) or '0'",
    )
});
static COMMIT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
         redis.call('SET', KEYS[2], ARGV[2])
         return redis.call('DEL', KEYS[1])",
    )
});

async fn consume(channel: &Channel, queue: &str, prefetch: u16) -> Result<Consumer> {
    channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
    let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
    Ok(channel.basic_consume(queue.into(), "bare".into(), options, arguments).await?)
}

pub async fn batched_ack(channel: &Channel, queue: &str) -> Result<()> {
    let probe = Probe::open()?;
    let mut deliveries = consume(channel, queue, 1000).await?;
    let mut timer = tokio::time::interval(ACK_WITHIN);
    let (mut done, mut acked) = (0, 0);
    loop {
        let batch = tokio::select! {
            biased;
            delivery = deliveries.next() => {
                let Some(delivery) = delivery.transpose()? else { bail!("the queue is gone") };
                probe.mark(serde_json::from_slice::<Work>(&delivery.data)?.n);
                done = delivery.delivery_tag;
                ACK_EVERY
            }
            _ = timer.tick() => 1,
        };
        if done - acked >= batch {
            channel.basic_ack(done, BasicAckOptions { multiple: true }).await?;
            acked = done;
        }
    }
}

/// Marks a message in the probe when its copy is confirmed. It reads no body.
pub async fn copy(channel: &Channel, queue: &str, output: &Channel, to: &str) -> Result<()> {
    let probe = Probe::open()?;
    let mut quorum = FieldTable::default();
    quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    output.queue_declare(to.into(), durable, quorum).await?;
    output.confirm_select(ConfirmSelectOptions::default()).await?;

    let send = async |Delivery { data, properties, .. }| -> Result<()> {
        let options = BasicPublishOptions::default();
        let confirm =
            output.basic_publish("".into(), to.into(), options, &data, properties).await?;
        ensure!(confirm.await?.is_ack(), "the broker refused a copy");
        Ok(())
    };
    let mut deliveries = consume(channel, queue, COPY_PREFETCH).await?;
    let mut copies = FuturesOrdered::new();
    // The copies end in the order of the deliveries, so their count is also a delivery tag.
    let (mut done, mut acked) = (0, 0);
    let mut timer = tokio::time::interval(ACK_WITHIN);
    loop {
        let batch = tokio::select! {
            biased;
            Some(copied) = copies.next() => {
                let () = copied?;
                probe.mark(usize::try_from(done)?);
                done += 1;
                ACK_EVERY
            }
            delivery = deliveries.next() => {
                let Some(delivery) = delivery.transpose()? else { bail!("the queue is gone") };
                copies.push_back(send(delivery));
                ACK_EVERY
            }
            _ = timer.tick() => 1,
        };
        if done - acked >= batch {
            channel.basic_ack(done, BasicAckOptions { multiple: true }).await?;
            acked = done;
        }
    }
}

#[derive(Args)]
pub struct TwoCall {
    #[arg(long)]
    redis_url: String,
    /// What the names of its Redis keys begin with.
    #[arg(long)]
    prefix: String,
    /// Jobs at once. With one hot key, 1 makes them queue here and not poll Redis.
    #[arg(long)]
    pool: usize,
}

impl TwoCall {
    pub async fn run(self, channel: &Channel, queue: &str) -> Result<()> {
        let server = self.redis_url.into_connection_info()?;
        let server = server.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let patient = AsyncConnectionConfig::new().set_response_timeout(None);
        let client = redis::Client::open(server)?;
        let worker = Arc::new(Worker {
            redis: client.get_multiplexed_async_connection_with_config(&patient).await?,
            prefix: self.prefix,
            pool: Semaphore::new(self.pool),
            probe: Probe::open()?,
        });
        let mut deliveries = consume(channel, queue, 256).await?;
        let mut jobs = JoinSet::new();
        loop {
            tokio::select! {
                delivery = deliveries.next() => {
                    let Some(delivery) = delivery.transpose()? else { bail!("the queue is gone") };
                    jobs.spawn(Arc::clone(&worker).work(delivery));
                }
                Some(ended) = jobs.join_next() => ended??,
            }
        }
    }
}

struct Worker {
    redis: MultiplexedConnection,
    prefix: String,
    pool: Semaphore,
    probe: Probe,
}

impl Worker {
    async fn work(self: Arc<Self>, delivery: Delivery) -> Result<()> {
        let Work { n, key, .. } = serde_json::from_slice(&delivery.data)?;
        let keys = ["lock", "state"].map(|kind| format!("{}{kind}:{key}", self.prefix));
        let mut redis = self.redis.clone();

        let slot = self.pool.acquire().await?;
        let count: u64 = loop {
            match ACQUIRE.key(&keys).arg(n).invoke_async(&mut redis).await? {
                Some(count) => break count,
                None => tokio::time::sleep(LOCK_POLL).await,
            }
        };
        self.probe.mark(n);
        let held: bool = COMMIT.key(&keys).arg(n).arg(count + 1).invoke_async(&mut redis).await?;
        ensure!(held, "job {n} lost its lock");
        drop(slot);

        delivery.ack(BasicAckOptions::default()).await?;
        Ok(())
    }
}
