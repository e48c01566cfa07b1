//! Ends a child that is no longer needed, and leaves it time to clean up.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::{ChildTask, TIME_TO_EXIT};
use crate::handler::child::ProcessExit;

/// How long a child has to exit after its stdin has closed. An app's shutdown hooks may flush to a server in that time.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);
/// A child that may not notice that its stdin has closed gets TERM after this long.
const TERM_DELAY: Duration = Duration::from_millis(500);

impl ChildTask {
    pub(super) async fn retire(&mut self) -> ProcessExit {
        self.stop_taking_calls();
        self.stdin.close();
        if self.running.is_empty() {
            let out_of_time = self.context.out_of_time.clone();
            tokio::select! {
                biased;
                exit = self.wait_for_clean_up() => return exit,
                () = sleep(TIME_TO_CLEAN_UP) => {}
                () = out_of_time.cancelled() => {}
            }
            warn!(
                job = self.context.job_name,
                handler = self.context.handler_name,
                "a child has not exited in time after its stdin closed, and is killed"
            );
            self.stop_child(Instant::now());
        } else {
            // The calls that are left at a shutdown have had the whole drain, and their jobs are being handed back.
            self.stop_child(Instant::now() + TIME_TO_EXIT);
        }
        self.read_until_exit().await
    }

    async fn wait_for_clean_up(&mut self) -> ProcessExit {
        let exit = match timeout(TERM_DELAY, self.read_until_exit()).await {
            Ok(exit) => exit,
            Err(_) => {
                if !self.exits_by_itself {
                    self.stop_child(Instant::now() + TIME_TO_CLEAN_UP);
                }
                self.read_until_exit().await
            }
        };
        // This marks the child as one that we have ended. It has exited, so no signal is sent.
        self.stop_child(Instant::now());
        exit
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
