//! The replica's own line for each lock, oldest job first. Only a job that its lines admit asks
//! Redis. The lines give order and spare Redis; exclusion is always Redis's word.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use super::pace::Pace;
use super::terms::{Age, Mode, Time};
use super::tuning::MAX_IN_REDIS;

pub(super) type LineId = usize;

/// A job's part in one line.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub line: LineId,
    pub mode: Mode,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// It waits, and younger jobs that conflict with it wait behind it.
    Queued,
    /// It has the lock, or has asked Redis for it.
    Using,
    /// It holds nobody up.
    Aside,
}

/// How many jobs use a lock in each mode.
#[derive(Clone, Copy, Default)]
pub(super) struct Users {
    exclusive: usize,
    shared: usize,
}

impl Users {
    pub fn of(&mut self, mode: Mode) -> &mut usize {
        match mode {
            Mode::Exclusive => &mut self.exclusive,
            Mode::Shared => &mut self.shared,
        }
    }
}

#[derive(Default)]
pub(super) struct Line {
    pub name: Arc<str>,
    /// The jobs that have a place in it, whatever their standing.
    members: usize,
    queued_exclusive: BTreeSet<Age>,
    queued_shared: BTreeSet<Age>,
    users: Users,
    /// When a job last stopped using it.
    used_at: Time,
    /// The queued jobs that wait for this line, and not for another.
    pub blocked: BTreeSet<Age>,
    in_redis: usize,
    /// Set once enough jobs wait for it in Redis, until all of those are through.
    is_shut: bool,
    /// When Redis last granted it to this replica in its turn.
    pub kept_since: Option<Time>,
    pub pace: Pace,
}

impl Line {
    pub fn admits(&self, age: Age, mode: Mode) -> bool {
        self.admits_beside(age, mode, Users::default())
    }

    /// As `admits`, where the users in `group` are no obstacle.
    pub fn admits_beside(&self, age: Age, mode: Mode, group: Users) -> bool {
        !self.is_shut && self.is_free_beside(age, mode, group)
    }

    /// As `admits_beside`, for a job that will not wait in Redis.
    pub fn is_free_beside(&self, age: Age, mode: Mode, group: Users) -> bool {
        let has_older = |queued: &BTreeSet<Age>| queued.first().is_some_and(|first| *first < age);
        let writers = self.users.exclusive > group.exclusive || has_older(&self.queued_exclusive);
        let sharers = self.users.shared > group.shared || has_older(&self.queued_shared);
        !(writers || mode == Mode::Exclusive && sharers)
    }

    /// The oldest of the queued jobs.
    pub fn first(&self) -> Option<Age> {
        self.queued_exclusive.first().into_iter().chain(self.queued_shared.first()).min().copied()
    }

    /// Since when nobody has used it, if nobody does.
    pub fn idle_since(&self) -> Option<Time> {
        (self.users.exclusive + self.users.shared == 0).then_some(self.used_at)
    }

    pub fn enter_redis(&mut self) {
        self.in_redis += 1;
        self.is_shut |= self.in_redis >= MAX_IN_REDIS;
    }

    /// Admits nobody until the jobs that wait for it in Redis are through.
    pub fn shut(&mut self) {
        self.is_shut |= self.in_redis > 0;
    }

    pub fn leave_redis(&mut self) {
        self.in_redis -= 1;
        self.is_shut &= self.in_redis > 0;
    }

    fn queued(&mut self, mode: Mode) -> &mut BTreeSet<Age> {
        match mode {
            Mode::Exclusive => &mut self.queued_exclusive,
            Mode::Shared => &mut self.queued_shared,
        }
    }
}

#[derive(Default)]
pub(super) struct Lines {
    lines: Slab<Line>,
    by_name: HashMap<Arc<str>, LineId>,
}

impl Lines {
    /// A place that stands aside, in a line that lasts until it is given to `leave`.
    pub fn join(&mut self, name: &str, mode: Mode, now: Time) -> Place {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| {
            let name: Arc<str> = name.into();
            let id = self.lines.insert(Line { name: name.clone(), ..Line::default() });
            self.by_name.insert(name, id);
            id
        });
        let line = &mut self.lines[id];
        if line.members == 0 {
            line.pace.resume(now);
            line.used_at = now;
        }
        line.members += 1;
        Place { line: id, mode, standing: Standing::Aside }
    }

    pub fn set_standing(&mut self, place: &mut Place, age: Age, standing: Standing, now: Time) {
        let line = &mut self.lines[place.line];
        match std::mem::replace(&mut place.standing, standing) {
            Standing::Queued => drop(line.queued(place.mode).remove(&age)),
            Standing::Using => {
                *line.users.of(place.mode) -= 1;
                line.used_at = now;
            }
            Standing::Aside => {}
        }
        match standing {
            Standing::Queued => drop(line.queued(place.mode).insert(age)),
            Standing::Using => *line.users.of(place.mode) += 1,
            Standing::Aside => {}
        }
    }

    /// Ends a place that stands aside. A line that expects deferred jobs back keeps its pace for them.
    pub fn leave(&mut self, place: Place, now: Time) {
        let line = &mut self.lines[place.line];
        line.members -= 1;
        if line.members == 0 && !line.pace.expects_returns(now) {
            self.by_name.remove(&self.lines.remove(place.line).name);
        }
    }

    pub fn forget_unused(&mut self, now: Time) {
        self.by_name.retain(|_, id| {
            let line = &self.lines[*id];
            let is_unused = line.members == 0 && !line.pace.expects_returns(now);
            if is_unused {
                self.lines.remove(*id);
            }
            !is_unused
        });
    }

    pub fn get(&self, id: LineId) -> Option<&Line> {
        self.lines.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().map(|(_, line)| line)
    }
}

impl Index<LineId> for Lines {
    type Output = Line;

    fn index(&self, id: LineId) -> &Line {
        &self.lines[id]
    }
}

impl IndexMut<LineId> for Lines {
    fn index_mut(&mut self, id: LineId) -> &mut Line {
        &mut self.lines[id]
    }
}
