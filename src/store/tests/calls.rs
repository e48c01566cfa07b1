//! The operations that the test sends, in a form that can be kept and sent again.

use std::rc::Rc;

use fastrand::Rng;

use crate::store::wire::{Answer, Operation, WireLimit};

const KEYS: [&str; 4] = ["a", "b", "c", "d"];
const LIMITS: [Limit; 3] = [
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
}

impl Ask {
    pub fn random(rng: &mut Rng, id: usize) -> Self {
        let mut keys = KEYS.to_vec();
        rng.shuffle(&mut keys);
        keys.truncate([0, 1, 1, 1, 1, 1, 2, 2, 3, 4][rng.usize(..10)]);
        Self {
            lease: LEASES[rng.usize(..LEASES.len())],
            writes: rng.usize(..=keys.len()),
            optimistic: !keys.is_empty() && rng.u8(..6) == 0,
            keys,
            limit: LIMITS.get(rng.usize(..10)).copied(),
            // Neighbours share an id, as copies of one job do.
            record: (rng.u8(..3) == 0).then(|| (id / 6).to_string()),
        }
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
    /// Sets each write key to the value.
    Commit {
        grant: Rc<Answer>,
        value: String,
        remember: u64,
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
    pub fn encode(&self) -> Vec<u8> {
        let (owner, ask) = (&*self.owner, &*self.ask);
        let names = |wanted| {
            ask.claims()
                .into_iter()
                .filter(|(_, mode)| *mode == wanted)
                .map(|(name, _)| name)
                .collect()
        };
        let operation = match &self.action {
            Action::Acquire => Operation::Acquire {
                owner,
                lease: ask.lease,
                label: "job id",
                writes: names(Mode::Write),
                reads: names(Mode::Read),
                state: ask.keys.clone(),
                limit: ask.limit.map(|limit| WireLimit {
                    name: limit.name.to_owned(),
                    running: limit.running,
                    interval: limit.pace.map(|(interval, _)| interval * 1000),
                    burst: limit.pace.map(|(_, burst)| burst),
                }),
                optimistic: ask.optimistic.then_some(ask.writes),
                record: ask.record.as_deref(),
            },
            &Action::Renew { waiting } => Operation::Renew { owner, waiting },
            Action::Commit { grant, value, remember } => Operation::Commit {
                owner,
                token: grant.token,
                keys: ask.keys[..ask.writes].to_vec(),
                values: vec![value; ask.writes],
                expiry: None,
                versions: &grant.versions,
                records: ask.record.as_slice(),
                outputs: "",
                remember: *remember,
            },
            Action::Release => Operation::Release { owner },
        };
        operation.encode()
    }
}
