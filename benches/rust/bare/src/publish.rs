//! The publisher. Every contender gets the same payloads, each in the envelope that it reads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench_probe::{Probe, Work};
use clap::{Args, ValueEnum};
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, PublisherConfirm};

const PAYLOAD_BYTES: usize = 200;
const UNCONFIRMED: usize = 4000;
const PERSISTENT: u8 = 2;

#[derive(Args)]
pub struct Plan {
    #[arg(long)]
    jobs: usize,
    /// The first job's place in the probe.
    #[arg(long, default_value_t = 0)]
    first: usize,
    #[arg(long)]
    envelope: Envelope,
    /// Gives this key to the jobs that would have a key each.
    #[arg(long)]
    key: Option<String>,
    /// Each job also has a `tenant`, which is the same as its key.
    #[arg(long)]
    tenants: bool,
    /// Every Nth job, from the first, has the one hot key. The rest have a key each.
    #[arg(long, value_name = "N")]
    hot_every: Option<usize>,
    /// Each job also has one of this many other keys, in turn.
    #[arg(long, value_name = "N")]
    payees: Option<NonZeroUsize>,
    /// How long a job on the hot key sleeps.
    #[arg(long, default_value_t = 0)]
    hot_ms: u64,
    /// How long any other job sleeps.
    #[arg(long, default_value_t = 0)]
    cold_ms: u64,
    /// Publishes this many a second, and marks each in the probe as it leaves.
    #[arg(long)]
    rate: Option<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Envelope {
    Plain,
    Celery,
    Dramatiq,
}

impl Plan {
    pub async fn publish(&self, channel: &Channel, queue: &str) -> Result<()> {
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        let mut pace = match self.rate {
            Some(rate) => {
                Some((tokio::time::interval(Duration::from_secs(1) / rate), Probe::open()?))
            }
            None => None,
        };
        let mut confirms = VecDeque::new();
        for n in self.first..self.first + self.jobs {
            let (body, properties) = self.envelope.wrap(n, &self.payload(n)?, queue);
            if let Some((interval, probe)) = &mut pace {
                interval.tick().await;
                probe.mark(n);
            }
            let (exchange, options) = ("".into(), BasicPublishOptions::default());
            let sent =
                channel.basic_publish(exchange, queue.into(), options, body.as_bytes(), properties);
            confirms.push_back(sent.await?);
            if confirms.len() == UNCONFIRMED {
                confirm(confirms.drain(..UNCONFIRMED / 2)).await?;
            }
        }
        confirm(confirms).await
    }

    fn payload(&self, n: usize) -> Result<String> {
        let (key, ms) = match self.hot_every {
            Some(every) if n.is_multiple_of(every) => ("hot".to_owned(), self.hot_ms),
            _ => (self.key.clone().unwrap_or_else(|| format!("account:{n}")), self.cold_ms),
        };
        let to = self.payees.map(|payees| format!("account:{}", n % payees));
        let mut work = Work { n, key, to, ms, pad: String::new() };
        // Only the daemon reads the tenant, so `Work` has no field for it.
        let tenant = match self.tenants {
            true => format!(r#""tenant":{},"#, serde_json::to_string(&work.key)?),
            false => String::new(),
        };
        work.pad = "x".repeat(PAYLOAD_BYTES - tenant.len() - serde_json::to_string(&work)?.len());
        let mut payload = serde_json::to_string(&work)?;
        payload.insert_str(1, &tenant);
        Ok(payload)
    }
}

async fn confirm(confirms: impl IntoIterator<Item = PublisherConfirm>) -> Result<()> {
    for confirm in confirms {
        ensure!(confirm.await?.is_ack(), "the broker refused a message");
    }
    Ok(())
}

impl Envelope {
    /// A peer's envelope has only the fields that it needs, which is cheaper for it than what its
    /// own producer sends.
    fn wrap(self, n: usize, payload: &str, queue: &str) -> (String, BasicProperties) {
        let id = format!("00000000-0000-4000-8000-{n:012x}");
        let properties = BasicProperties::default()
            .with_delivery_mode(PERSISTENT)
            .with_content_type("application/json".into());
        match self {
            Self::Plain => (payload.to_owned(), properties.with_message_id(id.into())),
            Self::Celery => {
                let mut headers = FieldTable::default();
                for (name, value) in [("lang", "py"), ("task", "work"), ("id", &id)] {
                    headers.insert(name.into(), AMQPValue::LongString(value.into()));
                }
                let properties = properties.with_content_encoding("utf-8".into());
                (format!("[[{payload}],{{}},{{}}]"), properties.with_headers(headers))
            }
            Self::Dramatiq => {
                let body = format!(
                    r#"{{"queue_name":"{queue}","actor_name":"work","args":[{payload}],"kwargs":{{}},"options":{{}},"message_id":"{id}","message_timestamp":0}}"#
                );
                (body, properties)
            }
        }
    }
}
