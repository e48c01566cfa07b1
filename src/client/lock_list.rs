//! Lists who holds each lock and who waits for it.

use super::Client;
use super::job_search::await_answers;
use crate::error::Error;
use crate::store::{ControlChange, ListedLock, QuestionSubject};

impl Client {
    /// Lists the locks whose keys start with `prefix`, most contended first.
    pub(crate) async fn locks(&self, prefix: &str) -> Result<Vec<ListedLock>, Error> {
        let mut locks = self.store().await?.list_locks().await?;
        locks.retain(|lock| lock.key.starts_with(prefix));
        Ok(locks)
    }

    /// Lists one key's lock with every job that waits for it. A replica's report names only the first
    /// waiters, so each replica is asked for the rest. If one does not answer, its report is used.
    pub(crate) async fn lock_with_all_waiters(&self, key: &str) -> Result<Vec<ListedLock>, Error> {
        let store = self.store().await?;
        // The question is stored in Redis, and names the lock of `key`. Replicas look for questions when the
        // version of the controls changes, which is all that the announcement does.
        let question = store.add_question(QuestionSubject::Line(format!("lock:{key}"))).await?;
        store.change_controls(ControlChange::AnnounceQuestion).await?;
        let (mut reports, mut answers) = await_answers(store, &question).await?;
        for report in &mut reports {
            if let Some(answer) = answers.remove(&report.id) {
                report.lines = answer.lines;
            }
        }
        let mut locks = store.locks_with(&reports).await?;
        locks.retain(|lock| lock.key == key);
        Ok(locks)
    }
}
