//! The operations that the test sends, in a form that can be kept and sent again.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::value::RawValue;

use crate::job::Keys;
use crate::store::locks::commit::{Commit, DoneJob, StateChange};
use crate::store::locks::request::{LockRequest, Records};
use crate::store::script::call::ScriptCall;
use crate::store::script::call::commit::GrantedRequest;
use crate::store::script::reply::ScriptAnswer;
use crate::store::{self};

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
    /// The milliseconds between starts, and the burst.
    pub pace: Option<(u64, u32)>,
}

#[derive(Debug, Default)]
pub struct TestRequest {
    pub lease: u64,
    /// The request's keys, of which the first `writes` are written.
    pub keys: Vec<&'static str>,
    pub writes: usize,
    pub optimistic: bool,
    pub limit: Option<Limit>,
    pub record: Option<String>,
    /// The request may pass the waiters of the keys that it writes.
    pub keeps: bool,
}

impl TestRequest {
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

    fn lock_request(&self, remember: u64) -> Arc<LockRequest> {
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

    pub fn locks(&self) -> Vec<(String, Mode)> {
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
    Extend(Rc<TestRequest>),
    /// Sets each write key to the value. `except` is a follower that goes on, with its token.
    Commit {
        grant: Rc<ScriptAnswer>,
        value: String,
        remember: u64,
        is_group: bool,
        except: Option<(Rc<TestRequest>, u64)>,
    },
    Release,
}

#[derive(Clone, Debug)]
pub struct TestOperation {
    pub owner: String,
    pub spec: Rc<TestRequest>,
    pub action: Action,
}

impl TestOperation {
    pub fn add_to(&self, script_call: &mut ScriptCall) {
        let (owner, spec) = (&*self.owner, &*self.spec);
        match &self.action {
            Action::Acquire => {
                let keeps =
                    Vec::from_iter((0..spec.writes).filter(|_| spec.keeps && !spec.optimistic));
                script_call.acquire(owner, &spec.lock_request(0), &keeps);
            }
            Action::Renew { waiting } => script_call.renew(owner, *waiting, None, None),
            Action::Extend(follower) => {
                script_call.extend(owner, &LockRequest::default(), &[follower.lock_request(0)])
            }
            Action::Commit { grant, value, remember, is_group, except } => {
                let (lock_request, value) =
                    (spec.lock_request(*remember), RawValue::from_string(value.clone()).unwrap());
                let change = |key: &String| {
                    (key.clone(), StateChange { value: value.clone(), expiry: None })
                };
                let commit = Commit {
                    state: lock_request.keys.write().iter().map(change).collect(),
                    jobs: vec![DoneJob {
                        checkpoint: None,
                        request: lock_request.clone(),
                        outputs: String::new(),
                        follow_ups: Vec::new(),
                        place: None,
                    }],
                    job_still_running: except
                        .as_ref()
                        .map(|(follower, token)| (follower.lock_request(0), *token)),
                    ..Commit::default()
                };
                let (token, versions) = (grant.token, &grant.versions);
                script_call.commit(
                    &GrantedRequest {
                        owner,
                        request: &lock_request,
                        token,
                        versions,
                        is_group: *is_group,
                    },
                    &commit,
                );
            }
            Action::Release => script_call.release(owner, None, None),
        }
    }
}
