//! Waiting for a job's answer on `reply_to`.

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::FieldTable;

use super::envelope::{Headers, header};
use super::values::short;
use super::{Broker, BrokerError, in_time};

/// How a job ended, as an answer's `leasehold-outcome` header says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    Done,
    Dead,
    Cancelled,
}

impl Outcome {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
        }
    }
}

pub(crate) struct Answer {
    pub outcome: Outcome,
    /// JSON: the result, or an object with the `error`.
    pub body: Vec<u8>,
}

/// A private queue for one answer; it goes when this is dropped.
pub(crate) struct AnswerQueue {
    name: String,
    deliveries: lapin::Consumer,
    _channel: lapin::Channel,
}

impl Broker {
    pub async fn answer_queue(&self) -> Result<AnswerQueue, BrokerError> {
        let connection = self.publisher.connection().await?;
        in_time(async {
            let channel = connection.create_channel().await?;
            let private = QueueDeclareOptions::exclusive().auto_delete();
            let name = channel
                .queue_declare(short(""), private, FieldTable::default())
                .await?
                .name()
                .clone();
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let deliveries = channel
                .basic_consume(name.clone(), short(""), options, FieldTable::default())
                .await?;
            lapin::Result::Ok(AnswerQueue { name: name.into(), deliveries, _channel: channel })
        })
        .await
    }
}

impl AnswerQueue {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn receive(mut self) -> Result<Answer, BrokerError> {
        let delivery = self.deliveries.next().await.ok_or(BrokerError::ConsumerEnded)??;
        let said = Headers(&delivery.properties).text(header::OUTCOME);
        let outcome = [Outcome::Dead, Outcome::Cancelled]
            .into_iter()
            .find(|outcome| Some(outcome.as_str()) == said.as_deref());
        Ok(Answer { outcome: outcome.unwrap_or(Outcome::Done), body: delivery.data })
    }
}
