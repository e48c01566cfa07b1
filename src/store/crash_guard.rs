//! The marks of the guard against crash loops. A *mark* says that a session has begun to run a message
//! and has not finished it. A *fingerprint* identifies the message across redeliveries. A mark that outlasts its
//! run counts as a crash.

use std::collections::HashMap;

use super::error::StoreError;
use super::handle::Store;

const MARK_LIFE_SECONDS: i64 = 7 * 24 * 3600;

impl Store {
    fn marks_key(&self, fingerprint: &str) -> String {
        self.key(format_args!("marks:{fingerprint}"))
    }

    /// Reads a message's marks: for each session, whether it ran the message with no other job beside
    /// it.
    pub async fn read_marks(&self, fingerprint: &str) -> Result<HashMap<String, bool>, StoreError> {
        self.query_one(redis::pipe().hgetall(self.marks_key(fingerprint))).await
    }

    pub async fn mark(&self, fingerprint: &str, alone: bool) -> Result<(), StoreError> {
        let key = self.marks_key(fingerprint);
        let mut write = redis::pipe();
        write.atomic().hset(&key, self.session_id(), alone);
        self.query(write.expire(&key, MARK_LIFE_SECONDS)).await
    }

    pub async fn clear_marks(&self, fingerprint: &str) -> Result<(), StoreError> {
        self.query(redis::pipe().del(self.marks_key(fingerprint))).await
    }
}
