//! Collects the replicas' answers to a question, as only a replica knows all the jobs that it holds.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::Error;
use crate::store::{Question, ReplicaAnswer, Report, Store};

/// How long to wait for the replicas' answers. A replica looks for questions twice a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns each live replica's report, with its answer if that came in time.
pub(super) async fn await_answers(
    store: &Store,
    question: &Question,
) -> Result<Vec<(Report, Option<ReplicaAnswer>)>, Error> {
    let reports = store.reports().await?;
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    loop {
        let mut answers = store.answers(question).await?;
        let all_answered = reports.iter().all(|report| answers.contains_key(&report.id));
        if all_answered || Instant::now() >= deadline {
            let answers: Vec<_> = reports.iter().map(|report| answers.remove(&report.id)).collect();
            return Ok(reports.into_iter().zip(answers).collect());
        }
        sleep(POLL_INTERVAL).await;
    }
}
