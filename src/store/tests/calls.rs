//! The operations that the test sends, in a form that can be kept and sent again.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use serde_json::value::RawValue;

use crate::job::Keys;
use crate::store::batch::{Batch, Holder};
use crate::store::wire::Answer;
use crate::store::{self, Change, Commit, DoneJob, LockRequest, Records};

const KEYS: [&str; 4] = ["a", "b", "c", "d"];
pub const LIMITS: [Limit; 3] = [
    Limit { name: "limit:few", running: Some(2), pace: None },
    Limit { name: "limit:slow", running: None, pace: Some((200, 2)) },
    Limit { name: "limit:both", running: Some(1), pace: Some((100, 1)) },
];
/// The clock moves in tens, so it never stands on the very millisecond of an expiry.
const LEASES: [u64; 3] = [305, 1005, 3005];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Write,
    Read,
    Limit,
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub running: Option<u32>,
    /// Milliseconds between starts, and the burst.
    pub pace: Option<(u64, u32)>,
}

#[derive(Debug, Default)]
pub struct Ask {
    pub lease: u64,
    /// The first `writes` of them are written.
    pub keys: Vec<&'static str>,
    pub writes: usize,
    pub optimistic: bool,
    pub limit: Option<Limit>,
    pub record: Option<String>,
    /// It may pass the waiters of the keys that it writes.
    pub keeps: bool,
}

impl Ask {
    pub fn random(rng: &mut Rng, id: usize) -> Self {
        let mut keys = KEYS.to_vec();
        rng.shuffle(&mut keys);
        keys.truncate([0, 1, 1, 1, 1, 1, 2, 2, 3, 4][rng.usize(..10)]);
        let writes = if rng.bool() { keys.len() } else { rng.usize(..=keys.len()) };
        keys[..writes].sort_unstable();
        keys[writes..].sort_unstable();
        Self {
            keeps: rng.u8(..10) == 0,
            lease: LEASES[rng.usize(..LEASES.len())],
            writes,
            optimistic: !keys.is_empty() && rng.u8(..6) == 0,
            keys,
            limit: LIMITS.get(rng.usize(..10)).copied(),
            // Neighbours share an id, as copies of one job do.
            record: (rng.u8(..3) == 0).then(|| format!("{:015}", id / 6)),
        }
    }

    pub fn follower(rng: &mut Rng) -> Self {
        Self { optimistic: false, limit: None, record: None, ..Self::random(rng, 0) }
    }

    fn claim(&self, remember: u64) -> Arc<LockRequest> {
        let names = |keys: &[&str]| keys.iter().map(|&key| key.to_owned()).collect();
        let limit = self.limit.map(|limit| store::Limit {
            key: limit.name["limit:".len()..].to_owned(),
            running: limit.running,
            rate: limit.pace.map(|(interval, burst)| {
                format!("{burst}/{}ms", interval * u64::from(burst)).parse().unwrap()
            }),
        });
        Arc::new(LockRequest {
            label: "job id".to_owned(),
            lease: Duration::from_millis(self.lease),
            keys: Keys::new(names(&self.keys[..self.writes]), names(&self.keys[self.writes..]))
                .into(),
            optimistic: self.optimistic,
            with_state: true,
            limit,
            records: Records {
                names: Vec::from_iter(self.record.clone()),
                remember: Duration::from_millis(remember),
                find_duplicates: true,
                ..Records::default()
            },
            ..LockRequest::default()
        })
    }

    pub fn key_locks(&self) -> impl Iterator<Item = (String, Mode)> {
        let mode = |index| if index < self.writes { Mode::Write } else { Mode::Read };
        self.keys.iter().enumerate().map(move |(index, key)| (format!("lock:{key}"), mode(index)))
    }

    pub fn claims(&self) -> Vec<(String, Mode)> {
        let id = self.record.iter().map(|record| (format!("id:{record}"), Mode::Write));
        let limit = self.limit.iter().map(|limit| (limit.name.to_owned(), Mode::Limit));
        self.key_locks().filter(|_| !self.optimistic).chain(id).chain(limit).collect()
    }
}

#[derive(Clone, Debug)]
pub enum Action {
    Acquire,
    Renew {
        waiting: bool,
    },
    Extend(Rc<Ask>),
    /// Sets each write key to the value. `except` is a follower that goes on, with its token.
    Commit {
        grant: Rc<Answer>,
        value: String,
        remember: u64,
        is_group: bool,
        except: Option<(Rc<Ask>, u64)>,
    },
    Release,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub owner: String,
    pub ask: Rc<Ask>,
    pub action: Action,
}

impl Call {
    pub fn add_to(&self, batch: &mut Batch) {
        let (owner, ask) = (&*self.owner, &*self.ask);
        match &self.action {
            Action::Acquire => {
                let keeps =
                    Vec::from_iter((0..ask.writes).filter(|_| ask.keeps && !ask.optimistic));
                batch.ask(owner, &ask.claim(0), &keeps);
            }
            Action::Renew { waiting } => batch.renew(owner, *waiting, None),
            Action::Extend(follower) => {
                batch.extend(owner, &LockRequest::default(), &[follower.claim(0)])
            }
            Action::Commit { grant, value, remember, is_group, except } => {
                let (claim, value) =
                    (ask.claim(*remember), RawValue::from_string(value.clone()).unwrap());
                let change =
                    |key: &String| (key.clone(), Change { value: value.clone(), expiry: None });
                let commit = Commit {
                    state: claim.keys.write().iter().map(change).collect(),
                    jobs: vec![DoneJob {
                        claim: claim.clone(),
                        outputs: String::new(),
                        follow_ups: Vec::new(),
                        place: None,
                    }],
                    except: except.as_ref().map(|(follower, token)| (follower.claim(0), *token)),
                    ..Commit::default()
                };
                let (token, versions) = (grant.token, &grant.versions);
                batch.commit(
                    &Holder { owner, claim: &claim, token, versions, is_group: *is_group },
                    &commit,
                );
            }
            Action::Release => batch.release(owner),
        }
    }
}
