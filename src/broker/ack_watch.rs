//! Learning that an ack is safe, which means that the broker will not deliver its message again.
//!
//! AMQP confirms no ack. But the broker handles a channel's frames in order, so an answer to a later
//! request shows that the ack has arrived. The queue then needs a moment to store it.

use std::time::Duration;

use lapin::Channel;
use lapin::options::ChannelFlowOptions;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// How long a queue is given to store an ack that its node has received.
const TIME_TO_STORE: Duration = Duration::from_millis(500);
/// The same when the connection is closing, where a drain is waiting.
const TIME_TO_STORE_AT_CLOSE: Duration = Duration::from_millis(100);

/// A function that is called once: with true if a delivery's ack gets as far as the function waits
/// for, and otherwise with false.
pub(crate) struct AckWatcher {
    stage: Stage,
    call: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// The broker has received the ack.
    Received,
    Safe,
}

impl AckWatcher {
    pub(super) fn new(stage: Stage, call: impl FnOnce(bool) + Send + Sync + 'static) -> Self {
        Self { stage, call: Some(Box::new(call)) }
    }

    pub(super) fn stage(&self) -> Stage {
        self.stage
    }

    fn report_reached(mut self) {
        self.call.take().into_iter().for_each(|call| call(true));
    }
}

impl Drop for AckWatcher {
    fn drop(&mut self) {
        self.call.take().into_iter().for_each(|call| call(false));
    }
}

/// The channel is always active, so this request changes nothing.
async fn round_trip(channel: &Channel) -> lapin::Result<()> {
    channel.channel_flow(ChannelFlowOptions { active: true }).await.map(drop)
}

/// As [`report_safe_acks`], for the watchers that only wait for the broker to receive an ack.
pub(super) async fn report_received_acks(
    channel: &Channel,
    mut sent: mpsc::UnboundedReceiver<Vec<AckWatcher>>,
) -> lapin::Result<()> {
    let mut batches = Vec::new();
    while sent.recv_many(&mut batches, usize::MAX).await > 0 {
        round_trip(channel).await?;
        batches.drain(..).flatten().for_each(AckWatcher::report_reached);
    }
    Ok(())
}

/// Takes the watchers of acks that have been sent, and reports to them. It ends when `sent` is closed
/// and all have heard, or when the channel fails.
pub(super) async fn report_safe_acks(
    channel: &Channel,
    mut sent: mpsc::UnboundedReceiver<Vec<AckWatcher>>,
    closing: &CancellationToken,
) -> lapin::Result<()> {
    let mut batches = Vec::new();
    while sent.recv_many(&mut batches, usize::MAX).await > 0 {
        round_trip(channel).await?;
        sleep(TIME_TO_STORE_AT_CLOSE).await;
        closing.run_until_cancelled(sleep(TIME_TO_STORE - TIME_TO_STORE_AT_CLOSE)).await;
        round_trip(channel).await?;
        batches.drain(..).flatten().for_each(AckWatcher::report_reached);
    }
    Ok(())
}
