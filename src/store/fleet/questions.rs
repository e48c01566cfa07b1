//! Asks every replica about one job or one lock. A replica's report names only so many jobs, while its
//! answer to a question is complete.
//!
//! The asker adds its question to the sorted set `questions` and changes the version of the controls,
//! which every replica watches. So a replica looks there only when something may be new.
//! Each replica adds its answer to the hash `answers:<question>`.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::report::LocalLine;
use crate::job::{Progress, random_id};
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

/// A question and its answers are kept for this long.
const LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QuestionSubject {
    /// The question is about the job with this label.
    Job(String),
    /// The question is about the line of the lock with this name.
    Line(String),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Question {
    pub id: String,
    pub subject: QuestionSubject,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ReplicaAnswer {
    pub jobs: Vec<HeldJob>,
    pub lines: Vec<LocalLine>,
}

/// A job that has been delivered to a replica, and is not settled yet.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct HeldJob {
    /// The job's own label, which differs from the one in the question if that names a task.
    pub label: String,
    pub is_running: bool,
    pub attempt: u32,
    /// The time since the job started, or since it arrived if it has not started.
    pub age_ms: u64,
    pub progress: Option<Progress>,
    pub writes: Vec<String>,
    pub reads: Vec<String>,
    /// The key of the job's limit, if it has one.
    pub limit: Option<String>,
}

impl Store {
    /// Stores a question. Replicas see it once the version of the controls changes.
    pub async fn add_question(&self, subject: QuestionSubject) -> Result<Question, StoreError> {
        let (question, key) = (Question { id: random_id(), subject }, self.key("questions"));
        let (now, life) = (self.now_ms().await?, milliseconds(LIFE));
        let text = serde_json::to_string(&question).unwrap_or_default();
        let mut write = redis::pipe();
        write.atomic().zrembyscore(&key, "-inf", now).zadd(&key, text, now + life);
        self.query::<()>(write.pexpire(&key, life as i64)).await.map(|()| question)
    }

    /// Reads the open questions. A question that cannot be parsed is from a newer version, and is left
    /// out.
    pub async fn questions(&self) -> Result<Vec<Question>, StoreError> {
        let texts = self.members("questions").await?;
        Ok(texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect())
    }

    pub async fn answer(
        &self,
        question: &Question,
        answer: &ReplicaAnswer,
    ) -> Result<(), StoreError> {
        let key = self.key(format_args!("answers:{}", question.id));
        let text = serde_json::to_string(answer).unwrap_or_default();
        let mut write = redis::pipe();
        write.atomic().hset(&key, self.session_id(), text);
        self.query(write.pexpire(&key, milliseconds(LIFE) as i64)).await
    }

    /// Reads the answers that have come so far, by session.
    pub async fn answers(
        &self,
        question: &Question,
    ) -> Result<HashMap<String, ReplicaAnswer>, StoreError> {
        let key = self.key(format_args!("answers:{}", question.id));
        let texts: HashMap<String, String> = self.query_one(redis::pipe().hgetall(key)).await?;
        let read =
            |(session, text): (_, String)| Some((session, serde_json::from_str(&text).ok()?));
        Ok(texts.into_iter().filter_map(read).collect())
    }
}
