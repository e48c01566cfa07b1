//! Ends a child that is no longer needed, and leaves it time to clean up.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::{ChildTask, TIME_TO_EXIT};
use crate::handler::child::ProcessExit;

/// How long a child has to exit after its stdin has closed. An app's shutdown hooks may flush to a server in that time.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);
/// A child that may not notice that its stdin has closed gets TERM after this long.
const TERM_DELAY: Duration = Duration::from_millis(500);

impl ChildTask {
    /// Ends a child that has given up its index in the pool.
    pub(in crate::handler::process) async fn retire(mut self: Box<Self>) {
        // A call that was made at the last moment is dropped, and so ends as `Unavailable` with no wait.
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        self.stdin.close();
        let exit = if self.running.values().all(|call| call.subject.is_ending()) {
            self.wait_for_clean_up().await
        } else {
            // The jobs that are left at a shutdown have had the whole drain, and are being handed back.
            self.stop_child(Instant::now() + TIME_TO_EXIT);
            self.read_until_exit().await
        };
        self.end(exit).await;
    }

    async fn wait_for_clean_up(&mut self) -> ProcessExit {
        let (out_of_time, kill_at) =
            (self.context.out_of_time.clone(), Instant::now() + TIME_TO_CLEAN_UP);
        let mut term_delay = pin!(sleep(TERM_DELAY).fuse());
        loop {
            tokio::select! {
                biased;
                () = out_of_time.cancelled() => break,
                () = sleep_until(kill_at) => break,
                () = &mut term_delay => if !self.exits_by_itself { self.stop_child(kill_at) },
                exit = self.read_until_exit() => return exit,
            }
        }
        warn!(
            job = self.context.job_name,
            handler = self.context.handler_name,
            "a child has not exited in time after its stdin closed, and is killed"
        );
        self.stop_child(Instant::now());
        self.read_until_exit().await
    }

    async fn read_until_exit(&mut self) -> ProcessExit {
        loop {
            tokio::select! {
                biased;
                exit = &mut self.exit => return exit.unwrap_or_default(),
                Some(line) = self.output.next() => self.handle_line(&line),
            }
        }
    }
}
