//! The replica's own line for each lock, oldest job first. A line *admits* a job if no user of the lock and
//! no older queued job conflicts with it, and a job asks Redis only once all its lines admit it. The lines
//! keep jobs in order and save calls to Redis, but only Redis guarantees exclusion.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use super::interface::{Age, Mode, Time};
use super::tuning::{MAX_IN_REDIS, MIN_LONG_BACKLOG};

pub(super) type LineId = usize;

/// A job's membership of one line.
#[derive(Clone, Copy)]
pub(super) struct LineEntry {
    pub line: LineId,
    pub mode: Mode,
    pub state: EntryState,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EntryState {
    /// The job waits, and younger jobs that conflict with it wait behind it.
    Queued,
    /// The job has the lock, or has asked Redis for it.
    Using,
    /// The job holds up no other. It has just joined, is leaving, or lets others pass while it waits for
    /// something else.
    Inactive,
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
    /// How many jobs have an entry in this line, in any state.
    members: usize,
    queued_exclusive: BTreeSet<Age>,
    queued_shared: BTreeSet<Age>,
    users: Users,
    /// When a job last stopped using the lock.
    used_at: Time,
    /// The queued jobs that wait for this line, and not for another.
    pub blocked: BTreeSet<Age>,
    /// How many of the line's jobs wait for the lock in Redis.
    in_redis: usize,
    /// The line admits no job until all that wait in Redis are through. This is set once enough wait there.
    waits_for_redis: bool,
    /// When Redis granted the lock to this replica, which may keep it for its own next jobs for
    /// `KEEP_FOR` from then on, even if other replicas wait.
    pub kept_since: Option<Time>,
    /// When one of the line's jobs last started, or else when the first of them joined it.
    pub moved_at: Time,
}

impl Line {
    pub fn admits(&self, age: Age, mode: Mode) -> bool {
        self.admits_beside(age, mode, Users::default())
    }

    /// Whether the line admits a job, if the users in `group` do not count as conflicts.
    pub fn admits_beside(&self, age: Age, mode: Mode, group: Users) -> bool {
        !self.waits_for_redis && self.is_free_beside(age, mode, group)
    }

    /// Whether no user outside `group`, and no older queued job, conflicts with a job. That is enough for a
    /// job that will not wait in Redis.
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

    /// Since when the lock has had no user, or `None` if it has one.
    pub fn idle_since(&self) -> Option<Time> {
        (self.users.exclusive + self.users.shared == 0).then_some(self.used_at)
    }

    /// Whether only a few jobs wait in the line, and none has or asks for the lock.
    pub fn is_short_and_idle(&self) -> bool {
        self.blocked.len() < MIN_LONG_BACKLOG && self.idle_since().is_some()
    }

    pub fn enter_redis(&mut self) {
        self.in_redis += 1;
        self.waits_for_redis |= self.in_redis >= MAX_IN_REDIS;
    }

    /// Admits no job until those that wait for the lock in Redis are through.
    pub fn wait_for_redis(&mut self) {
        self.waits_for_redis |= self.in_redis > 0;
    }

    pub fn leave_redis(&mut self) {
        self.in_redis -= 1;
        self.waits_for_redis &= self.in_redis > 0;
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
    /// Returns an inactive entry in the lock's line. The line lasts at least until the entry is given to
    /// `leave`.
    pub fn join(&mut self, name: &str, mode: Mode, now: Time) -> LineEntry {
        let id = self.by_name.get(name).copied().unwrap_or_else(|| {
            let name: Arc<str> = name.into();
            let id = self.lines.insert(Line {
                name: name.clone(),
                used_at: now,
                moved_at: now,
                ..Line::default()
            });
            self.by_name.insert(name, id);
            id
        });
        self.lines[id].members += 1;
        LineEntry { line: id, mode, state: EntryState::Inactive }
    }

    pub fn set_entry_state(
        &mut self,
        entry: &mut LineEntry,
        age: Age,
        state: EntryState,
        now: Time,
    ) {
        let line = &mut self.lines[entry.line];
        match std::mem::replace(&mut entry.state, state) {
            EntryState::Queued => drop(line.queued(entry.mode).remove(&age)),
            EntryState::Using => {
                *line.users.of(entry.mode) -= 1;
                line.used_at = now;
            }
            EntryState::Inactive => {}
        }
        match state {
            EntryState::Queued => drop(line.queued(entry.mode).insert(age)),
            EntryState::Using => *line.users.of(entry.mode) += 1,
            EntryState::Inactive => {}
        }
    }

    /// Removes an inactive entry.
    pub fn leave(&mut self, entry: LineEntry) {
        let line = &mut self.lines[entry.line];
        line.members -= 1;
        if line.members == 0 {
            self.by_name.remove(&self.lines.remove(entry.line).name);
        }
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
