//! Waiting for a job's answer on `reply_to`.

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::FieldTable;

use super::connect::Connection;
use super::envelope::{Headers, header};
use super::error::{BrokerError, in_time};
use super::outgoing::AnswerKind;
use super::values::short;

pub(crate) struct Answer {
    pub kind: AnswerKind,
    /// JSON: the result, or an object with the `error`.
    pub body: Vec<u8>,
}

/// A private queue for one answer; it goes when this is dropped.
pub(crate) struct AnswerQueue {
    name: String,
    deliveries: lapin::Consumer,
    _channel: lapin::Channel,
}

impl AnswerQueue {
    pub(super) async fn declare(connection: &Connection) -> Result<Self, BrokerError> {
        let channel = connection.channel().await?;
        let private = QueueDeclareOptions::exclusive().auto_delete();
        let queue =
            in_time(channel.queue_declare(short(""), private, FieldTable::default())).await?;
        let (name, options) =
            (queue.name(), BasicConsumeOptions { no_ack: true, ..Default::default() });
        let consuming =
            channel.basic_consume(name.clone(), short(""), options, FieldTable::default());
        let deliveries = in_time(consuming).await?;
        Ok(Self { name: name.to_string(), deliveries, _channel: channel })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn receive(mut self) -> Result<Answer, BrokerError> {
        let delivery = self.deliveries.next().await.ok_or(BrokerError::ConsumerEnded)??;
        let said = Headers(&delivery.properties).text(header::OUTCOME);
        let kind = [AnswerKind::Dead, AnswerKind::Cancelled]
            .into_iter()
            .find(|kind| Some(kind.as_str()) == said.as_deref());
        Ok(Answer { kind: kind.unwrap_or(AnswerKind::Done), body: delivery.data })
    }
}
