//! Waiting for a job's answer, which a replica sends to the queue in the job's `reply_to`.

use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;

use crate::broker::connection::connect::Connection;
use crate::broker::error::{BrokerError, with_timeout};
use crate::broker::message::headers::{Headers, header};
use crate::broker::message::values::short_string;
use crate::broker::publish::outgoing::AnswerKind;
use crate::broker::queues::topology::consume_without_acks;

pub(crate) struct JobAnswer {
    pub kind: AnswerKind,
    /// The body is JSON: the job's result, or an object with the `error`.
    pub body: Vec<u8>,
}

/// A private queue for one answer. The broker deletes the queue when this value is dropped.
pub(crate) struct AnswerQueue {
    name: String,
    deliveries: lapin::Consumer,
    _channel: lapin::Channel,
}

impl AnswerQueue {
    pub(in crate::broker) async fn declare(connection: &Connection) -> Result<Self, BrokerError> {
        let channel = connection.channel().await?;
        let private = QueueDeclareOptions::exclusive().auto_delete();
        let queue =
            with_timeout(channel.queue_declare(short_string(""), private, FieldTable::default()))
                .await?;
        let name = queue.name().to_string();
        let deliveries = consume_without_acks(&channel, &name).await?;
        Ok(Self { name, deliveries, _channel: channel })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn receive(mut self) -> Result<JobAnswer, BrokerError> {
        let delivery = self.deliveries.next().await.ok_or(BrokerError::ConsumerEnded)??;
        let outcome = Headers(&delivery.properties).text(header::OUTCOME);
        let kind = [AnswerKind::Dead, AnswerKind::Cancelled]
            .into_iter()
            .find(|kind| Some(kind.as_str()) == outcome.as_deref());
        Ok(JobAnswer { kind: kind.unwrap_or(AnswerKind::Done), body: delivery.data })
    }
}
