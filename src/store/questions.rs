//! Asking every replica about a job or a lock. A report names only so many jobs; an answer is whole.
//!
//! The asker adds its question to `questions` and changes the version of the orders, so a replica
//! looks there only when something may be new. Each replica adds its answer to `answers:<question>`.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::wire::milliseconds;
use super::{LocalLine, Store, StoreError};
use crate::job::random_id;

const LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Subject {
    /// By its label.
    Job(String),
    /// By the name of its lock.
    Line(String),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Question {
    pub id: String,
    pub subject: Subject,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Answer {
    pub jobs: Vec<HeldJob>,
    pub lines: Vec<LocalLine>,
}

/// A job that a replica has in hand.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct HeldJob {
    pub is_running: bool,
    pub attempt: u32,
    /// Since it started, or else since it arrived.
    pub age_ms: u64,
    pub writes: Vec<String>,
    pub reads: Vec<String>,
    pub limit: Option<String>,
}

impl Store {
    /// Replicas see it with the next order that is given.
    pub async fn post_question(&self, subject: Subject) -> Result<Question, StoreError> {
        let (question, key) = (Question { id: random_id(), subject }, self.key("questions"));
        let (now, life) = (self.now_ms().await?, milliseconds(LIFE));
        let text = serde_json::to_string(&question).unwrap_or_default();
        let mut post = redis::pipe();
        post.atomic().zrembyscore(&key, "-inf", now).zadd(&key, text, now + life);
        self.query::<()>(post.pexpire(&key, life as i64)).await.map(|()| question)
    }

    /// Those that we cannot read are a newer version's.
    pub async fn questions(&self) -> Result<Vec<Question>, StoreError> {
        let texts = self.members("questions").await?;
        Ok(texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect())
    }

    pub async fn answer(&self, question: &Question, answer: &Answer) -> Result<(), StoreError> {
        let key = self.key(format_args!("answers:{}", question.id));
        let text = serde_json::to_string(answer).unwrap_or_default();
        let mut write = redis::pipe();
        write.atomic().hset(&key, self.session_id(), text);
        self.query(write.pexpire(&key, milliseconds(LIFE) as i64)).await
    }

    /// Those that have come so far, by session.
    pub async fn answers(
        &self,
        question: &Question,
    ) -> Result<HashMap<String, Answer>, StoreError> {
        let key = self.key(format_args!("answers:{}", question.id));
        let (texts,): (HashMap<String, String>,) = self.query(redis::pipe().hgetall(key)).await?;
        let read =
            |(session, text): (_, String)| Some((session, serde_json::from_str(&text).ok()?));
        Ok(texts.into_iter().filter_map(read).collect())
    }
}
