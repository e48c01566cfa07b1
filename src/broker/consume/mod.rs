//! Taking deliveries, and settling them.
//!
//! A *subscription* is what AMQP calls a consumer: one `basic.consume` on a channel. Our `Consumer` may have several.
//!
//! - `consumer`: consuming one queue, with a window that can change.
//! - `overflow_opener`: opening consumers of that queue's overflow queues.
//! - `channel`: one channel of a consumer.
//! - `subscriptions`: reading a channel's subscriptions as one stream.
//! - `draining`: channels that only wait for their last jobs.
//! - `delivery`: one delivered message, and the ways to settle it.
//! - `settler`: the task that sends a channel's acks and nacks.
//! - `ack_watch`: learning that an ack is safe.
//! - `hand_back_order`: handing a channel's last deliveries back in their order.
//! - `answer_queue`: waiting for a job's answer.

pub(super) mod ack_watch;
pub(super) mod answer_queue;
mod channel;
pub(super) mod consumer;
pub(super) mod delivery;
mod draining;
pub(super) mod hand_back_order;
pub(super) mod overflow_opener;
mod settler;
pub(super) mod subscriptions;
