//! Lists who holds each lock and who waits for it.

use super::Client;
use super::questions::await_answers;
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
        let question = store.add_question(QuestionSubject::Line(format!("lock:{key}"))).await?;
        store.change_controls(ControlChange::AnnounceQuestion).await?;
        let mut reports = Vec::new();
        for (mut report, answer) in await_answers(store, &question).await? {
            report.lines = answer.map_or(report.lines, |answer| answer.lines);
            reports.push(report);
        }
        let mut locks = store.locks_with(&reports).await?;
        locks.retain(|lock| lock.key == key);
        Ok(locks)
    }
}
