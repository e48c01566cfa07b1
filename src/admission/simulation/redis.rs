//! A model of the lock table: exclusion, lines in the order of asking, rates, and keeping a key.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::admission::{GroupId, Mode, Time};

/// A replica's index, and its request.
pub type Owner = (usize, GroupId);
pub type Locks = Vec<(String, Mode)>;

pub enum Answer {
    Granted,
    Waiting(String),
}

struct Waiter {
    owner: Owner,
    locks: Locks,
    line: String,
    moves: u32,
}

#[derive(Default)]
pub struct Redis {
    holders: BTreeMap<Owner, Locks>,
    held: HashMap<String, Vec<Mode>>,
    waiters: Vec<Waiter>,
    /// The time between starts of any lock whose name begins with `rate`, and when each allows the next.
    pub interval: Duration,
    allowed_at: HashMap<String, Time>,
    /// How many holders any lock may have whose name begins with `limit`.
    pub running: usize,
    /// Something has been freed that a waiter wants.
    pub may_advance: bool,
    /// The most waiters that one line has had.
    pub longest_line: usize,
}

fn conflicts(one: Mode, other: Mode) -> bool {
    one == Mode::Exclusive || other == Mode::Exclusive
}

impl Redis {
    /// Returns the lock that is in the way. Only the first `ahead` waiters count, and none for the locks in
    /// `kept`.
    fn blocker(
        &self,
        locks: &[(String, Mode)],
        ahead: usize,
        kept: &[usize],
        now: Time,
    ) -> Option<Answer> {
        locks.iter().enumerate().find_map(|(index, (name, mode))| {
            let is_held =
                self.held.get(name).into_iter().flatten().any(|held| conflicts(*held, *mode));
            let is_limit = name.starts_with("rate") || name.starts_with("limit");
            let is_wanted = !kept.contains(&index)
                && self.waiters[..ahead].iter().any(|waiter| {
                    (waiter.line == *name || waiter.moves >= 3)
                        && waiter.locks.iter().any(|(other_name, wants)| {
                            other_name == name && (is_limit || conflicts(*wants, *mode))
                        })
                });
            let is_too_soon = self.allowed_at.get(name).is_some_and(|&time| time > now);
            let is_full = name.starts_with("limit")
                && self.held.get(name).is_some_and(|held| held.len() >= self.running);
            (is_held || is_wanted || is_too_soon || is_full).then(|| Answer::Waiting(name.clone()))
        })
    }

    pub fn hold(&mut self, owner: Owner, locks: Locks, now: Time) {
        for (name, mode) in &locks {
            self.held.entry(name.clone()).or_default().push(*mode);
            if name.starts_with("rate") {
                self.allowed_at.insert(name.clone(), now + self.interval);
            }
        }
        self.holders.entry(owner).or_default().extend(locks);
    }

    pub fn ask(&mut self, owner: Owner, locks: Locks, kept: &[usize], now: Time) -> Answer {
        let Some(answer) = self.blocker(&locks, self.waiters.len(), kept, now) else {
            self.hold(owner, locks, now);
            return Answer::Granted;
        };
        if let Answer::Waiting(line) = &answer {
            let length = self.waiters.iter().filter(|waiter| waiter.line == *line).count() + 1;
            self.longest_line = self.longest_line.max(length);
            self.waiters.push(Waiter { owner, locks, line: line.clone(), moves: 0 });
        }
        answer
    }

    /// Adds a follower's locks to its group's if they are free, and returns whether they were.
    pub fn extend(&mut self, owner: Owner, mut locks: Locks, now: Time) -> bool {
        let Some(held) = self.holders.get(&owner) else { return false };
        locks.retain(|(name, _)| !held.contains(&(name.clone(), Mode::Exclusive)));
        let is_free = self.blocker(&locks, self.waiters.len(), &[], now).is_none();
        if is_free {
            self.hold(owner, locks, now);
        }
        is_free
    }

    /// Returns whether the owner held anything.
    pub fn release(&mut self, owner: Owner, except: &[(String, Mode)]) -> bool {
        self.waiters.retain(|waiter| waiter.owner != owner);
        let Some(locks) = self.holders.remove(&owner) else { return false };
        let (kept, freed): (Locks, Locks) =
            locks.into_iter().partition(|(name, _)| except.iter().any(|(kept, _)| kept == name));
        for (name, mode) in freed {
            self.may_advance |=
                !name.starts_with("rate") && self.waiters.iter().any(|waiter| waiter.line == name);
            let modes = self.held.get_mut(&name).unwrap();
            modes.remove(modes.iter().position(|held| *held == mode).unwrap());
        }
        self.holders.extend((!kept.is_empty()).then_some((owner, kept)));
        true
    }

    /// Grants to the waiters that can be served, and says what has become of them.
    pub fn advance(&mut self, now: Time) -> Vec<(Owner, Answer)> {
        let (mut notices, mut index) = (Vec::new(), 0);
        while let Some(waiter) = self.waiters.get(index) {
            let mut own = waiter.locks.iter().filter(|(name, _)| *name == waiter.line);
            let is_held = |(name, mode): &(String, Mode)| {
                self.held.get(name).into_iter().flatten().any(|held| conflicts(*held, *mode))
                    || self.allowed_at.get(name).is_some_and(|time| *time > now)
            };
            if own.any(is_held) {
                index += 1;
                continue;
            }
            match self.blocker(&waiter.locks, index, &[], now) {
                Some(Answer::Waiting(line)) => {
                    let waiter = &mut self.waiters[index];
                    if line != waiter.line {
                        (waiter.line, waiter.moves) = (line.clone(), waiter.moves + 1);
                        notices.push((waiter.owner, Answer::Waiting(line)));
                    }
                    index += 1;
                }
                _ => {
                    let Waiter { owner, locks, .. } = self.waiters.remove(index);
                    self.hold(owner, locks, now);
                    notices.push((owner, Answer::Granted));
                }
            }
        }
        notices
    }

    /// Whether no replica holds or wants anything.
    pub fn is_idle(&self, replicas: usize) -> bool {
        self.waiters.is_empty() && self.holders.keys().all(|(replica, _)| *replica >= replicas)
    }
}
