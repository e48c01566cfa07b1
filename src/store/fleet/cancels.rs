//! What a cancel names, and the copy of all cancels that each replica keeps.
//!
//! Redis has the cancels in the sorted set `cancelled`. A member is a *label*, and its score is the time at which the
//! cancel ends. Each new cancel gets a higher score than all others, so a replica reads only those above the last that
//! it has. If its count then differs from Redis's, as after an undo, it reads them all again.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::job::MAX_DELAY;

/// A cancel waits this long for its job: a day more than the longest delay.
pub(crate) const CANCEL_LIFE: Duration = MAX_DELAY.saturating_add(Duration::from_secs(24 * 3600));
/// Every replica holds all the cancels in memory, at about 50 bytes each.
pub(crate) const MAX_CANCELS: usize = 1_000_000;

/// A label has this in place of a job's name for a task that is cancelled by its task id alone.
pub(crate) const ANY_JOB: &str = "*";
/// As `ANY_JOB`, for a task that is *revoked*: it does not start, but a run that has begun goes on and commits.
pub(crate) const REVOKED: &str = "*revoked";

/// A job's name holds no space, so the label can be split again.
pub(crate) fn job_label(job: &str, id: &str) -> String {
    [job, " ", id].concat()
}

pub(in crate::store) fn split_label(label: &str) -> (&str, &str) {
    label.split_once(' ').unwrap_or((label, ""))
}

/// The labels by which a job can be cancelled through the id of its task.
#[derive(Clone, Debug)]
pub(crate) struct TaskLabels {
    pub cancelled: [String; 2],
    pub revoked: String,
}

impl TaskLabels {
    pub fn new(job: &str, task_id: &str) -> Self {
        let cancelled = [job, ANY_JOB].map(|job| job_label(job, task_id));
        Self { cancelled, revoked: job_label(REVOKED, task_id) }
    }

    pub fn into_all(self) -> impl Iterator<Item = String> {
        self.cancelled.into_iter().chain([self.revoked])
    }
}

/// The cancels that follow a given score in Redis.
pub(crate) struct CancelPage {
    /// The labels with their scores, lowest first.
    pub cancels: Vec<(String, f64)>,
    pub is_last: bool,
    /// How many cancels Redis has in all, and the lowest of their scores.
    pub count: usize,
    pub lowest_score: f64,
}

/// 128 bits of a label's hash, which take less memory than the label.
type LabelHash = [u64; 2];

#[derive(Default)]
pub(crate) struct Cancels {
    hashers: [RandomState; 2],
    /// The score of each cancel that has been read from Redis.
    stored: HashMap<LabelHash, f64>,
    /// While all cancels are read again, these are the ones so far. They replace `stored` at the end.
    read_again: Option<HashMap<LabelHash, f64>>,
    last_score_read: f64,
    lowest_score: f64,
    /// The cancels of this replica's monitors that have not come back from Redis, each with its serial number. In a
    /// replica that has no Redis they stay here.
    local: HashMap<LabelHash, usize>,
    last_serial_number: usize,
}

impl Cancels {
    fn hash(&self, label: &str) -> LabelHash {
        self.hashers.each_ref().map(|hasher| hasher.hash_one(label))
    }

    pub fn contains(&self, label: &str) -> bool {
        if self.stored.is_empty() && self.local.is_empty() {
            return false;
        }
        let hash = self.hash(label);
        self.stored.contains_key(&hash) || self.local.contains_key(&hash)
    }

    /// Adds a cancel that holds in this replica at once. At the limit, the older half of those is forgotten.
    pub fn add_local(&mut self, label: &str) {
        self.last_serial_number += 1;
        self.local.insert(self.hash(label), self.last_serial_number);
        if self.local.len() > MAX_CANCELS {
            let oldest_kept = self.last_serial_number - MAX_CANCELS / 2;
            self.local.retain(|_, number| *number >= oldest_kept);
        }
    }

    /// The score after which the next page must begin.
    pub fn last_score_read(&self) -> f64 {
        self.last_score_read
    }

    /// Takes in a page, and returns whether this copy now agrees with Redis.
    pub fn add_page(&mut self, page: CancelPage) -> bool {
        for (label, score) in page.cancels {
            let hash = self.hash(&label);
            self.local.remove(&hash);
            self.read_again.as_mut().unwrap_or(&mut self.stored).insert(hash, score);
            self.last_score_read = score;
        }
        if !page.is_last {
            return false;
        }
        if let Some(all) = self.read_again.take() {
            self.stored = all;
        }
        // Redis removes the cancels that have ended, which are those with the lowest scores.
        if page.lowest_score != self.lowest_score {
            self.lowest_score = page.lowest_score;
            self.stored.retain(|_, score| *score >= page.lowest_score);
        }
        let agrees = self.stored.len() == page.count;
        if !agrees {
            (self.read_again, self.last_score_read) = (Some(HashMap::new()), 0.0);
        }
        agrees
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `in_redis` in pages of two, and returns how many cancels were transferred.
    fn read(copy: &mut Cancels, in_redis: &[(&str, f64)]) -> usize {
        let mut transferred = 0;
        loop {
            let after = copy.last_score_read();
            let newer = in_redis.iter().filter(|(_, score)| *score > after);
            let cancels: Vec<_> =
                newer.take(2).map(|&(it, score)| (it.to_owned(), score)).collect();
            transferred += cancels.len();
            let lowest_score = in_redis.first().map_or(f64::INFINITY, |(_, score)| *score);
            let (is_last, count) = (cancels.len() < 2, in_redis.len());
            if copy.add_page(CancelPage { cancels, is_last, count, lowest_score }) {
                return transferred;
            }
        }
    }

    fn held(copy: &Cancels) -> String {
        ["a", "b", "c", "d", "e"].into_iter().filter(|label| copy.contains(label)).collect()
    }

    #[test]
    fn a_copy_follows_new_ended_and_undone_cancels_and_reads_all_only_after_an_undo() {
        let (mut copy, [a, b, c, d, e]) =
            (Cancels::default(), [("a", 1.0), ("b", 2.0), ("c", 3.0), ("d", 4.0), ("e", 5.0)]);
        assert_eq!((read(&mut copy, &[a, b, c]), held(&copy)), (3, "abc".into()));
        assert_eq!((read(&mut copy, &[b, c, d]), held(&copy)), (1, "bcd".into()));
        assert_eq!((read(&mut copy, &[b, d, e]), held(&copy)), (4, "bde".into()));
        assert_eq!((read(&mut copy, &[]), held(&copy)), (0, String::new()));
        assert_eq!((read(&mut copy, &[a]), held(&copy)), (1, "a".into()));
    }

    #[test]
    fn a_local_cancel_holds_until_redis_has_it_and_can_then_be_undone() {
        let mut copy = Cancels::default();
        copy.add_local("a");
        read(&mut copy, &[]);
        assert_eq!(held(&copy), "a");
        read(&mut copy, &[("a", 1.0)]);
        assert_eq!(held(&copy), "a");
        read(&mut copy, &[]);
        assert_eq!(held(&copy), "");
    }
}
