//! The crash-loop guard's marks: which sessions began a message and have not finished it.

use std::collections::HashMap;

use super::{Store, StoreError};

const MARK_LIFE_SECONDS: i64 = 7 * 24 * 3600;

impl Store {
    fn marks_key(&self, fingerprint: &str) -> String {
        self.key(format_args!("marks:{fingerprint}"))
    }

    /// By session, whether it ran the message alone.
    pub async fn read_marks(&self, fingerprint: &str) -> Result<HashMap<String, bool>, StoreError> {
        self.query(redis::pipe().hgetall(self.marks_key(fingerprint))).await.map(|(marks,)| marks)
    }

    pub async fn mark(&self, fingerprint: &str, alone: bool) -> Result<(), StoreError> {
        let key = self.marks_key(fingerprint);
        self.query(
            redis::pipe()
                .atomic()
                .hset(&key, self.session_id(), alone)
                .expire(&key, MARK_LIFE_SECONDS),
        )
        .await
    }

    pub async fn clear_marks(&self, fingerprint: &str) -> Result<(), StoreError> {
        self.query(redis::pipe().del(self.marks_key(fingerprint))).await
    }
}
