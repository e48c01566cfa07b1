//! Learning that an ack is safe.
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
/// The shorter time that a queue is given when the connection is closing, as a drain is waiting.
const TIME_TO_STORE_AT_CLOSE: Duration = Duration::from_millis(100);

/// A callback that is called once: with true if a delivery's ack reaches `stage`, and with false if
/// the watcher is dropped before that.
pub(crate) struct AckWatcher {
    pub(super) stage: AckStage,
    call: Option<Box<dyn FnOnce(bool) + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AckStage {
    /// The broker has received the ack.
    Received,
    /// The queue has also had time to store the ack.
    Safe,
}

impl AckWatcher {
    pub(super) fn new(stage: AckStage, call: impl FnOnce(bool) + Send + Sync + 'static) -> Self {
        Self { stage, call: Some(Box::new(call)) }
    }

    fn report(&mut self, has_reached_stage: bool) {
        if let Some(call) = self.call.take() {
            call(has_reached_stage);
        }
    }
}

impl Drop for AckWatcher {
    fn drop(&mut self) {
        self.report(false);
    }
}

/// Makes a request that changes nothing, as the channel is always active, and waits for the answer.
async fn round_trip(channel: &Channel) -> lapin::Result<()> {
    channel.channel_flow(ChannelFlowOptions { active: true }).await.map(drop)
}

/// Takes the watchers of acks that have been sent, and tells each when its ack has reached `stage`. The
/// function ends when `sent` is closed and all have been told, or when the channel fails.
pub(super) async fn report_acks(
    channel: &Channel,
    stage: AckStage,
    mut sent: mpsc::UnboundedReceiver<Vec<AckWatcher>>,
    closing: &CancellationToken,
) -> lapin::Result<()> {
    let mut batches = Vec::new();
    while sent.recv_many(&mut batches, usize::MAX).await > 0 {
        round_trip(channel).await?;
        if stage == AckStage::Safe {
            sleep(TIME_TO_STORE_AT_CLOSE).await;
            closing.run_until_cancelled(sleep(TIME_TO_STORE - TIME_TO_STORE_AT_CLOSE)).await;
            // A second answer shows that the node has not crashed while the queue stored the acks.
            round_trip(channel).await?;
        }
        batches.drain(..).flatten().for_each(|mut watcher| watcher.report(true));
    }
    Ok(())
}
