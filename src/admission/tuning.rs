//! Admission's constants, each with its reason.
//!
//! A line *moves* when one of its jobs starts, and its *pace* is how fast it moves. A window is narrowed
//! by replacing it: its size is set to 0, and a new one opens.

use std::time::Duration;

/// How often waiting jobs are looked at, and speeds are measured.
pub(crate) const TICK: Duration = Duration::from_millis(25);

/// How long a replica keeps a key for its own next jobs, and a group stays open. Handing a key to
/// another replica costs a few round trips, which this makes rare, and people do not notice it.
pub(super) const KEEP_FOR: Duration = Duration::from_millis(25);

/// How long a job may hold others up while it waits for something else. It then *yields*: it lets them pass
/// in its lines, or gives up the keys that it has no slot for.
pub(super) const HOLD_UP_FOR: Duration = Duration::from_millis(250);

/// How often a job yields. After that it keeps what it has, so it cannot starve.
pub(super) const MAX_YIELDS: u32 = 3;

/// The most jobs of one line that wait in Redis. Only readers and the jobs of a limit can be more
/// than one, and these are enough for Redis to start them together.
pub(super) const MAX_IN_REDIS: usize = 16;

/// The most jobs of a type that get their keys ahead of their slot. They hide the round trip to
/// Redis, and are sized to start within a tick.
pub(super) const MAX_AHEAD: usize = 256;

/// The most followers of a group that get their keys ahead of their run. The group's key is idle while
/// Redis grants the first of them, and the grants of those that have not run when it closes are wasted, so
/// more would be slower.
pub(super) const MAX_FOLLOWERS_AHEAD: usize = 128;

/// The most locks of a group, with one for each job's id. A job can have four such locks, and Lua takes 8,000
/// arguments to a command.
pub(super) const MAX_GROUP_LOCKS: usize = 2000;

/// A batch takes no more jobs once their bodies have this many bytes, as its document is a copy of all.
pub(super) const MAX_BATCH_BYTES: usize = 16 << 20;

/// The most jobs of a queue that a window expects to run in batches at once. It holds twice as many.
pub(super) const MAX_BATCHED: usize = 2500;

/// An automatic window holds this much work, which hides the round trip to the broker.
pub(super) const WINDOW_DEPTH: Duration = Duration::from_millis(100);

/// Job types of one queue can share a handler's capacity. When one type's backlog fills that, this much of the backlog
/// is held, to reach the other types' jobs further back in the queue. A replica that starts meanwhile gets none of it,
/// which is why it is not more.
pub(super) const LOOK_AHEAD: Duration = Duration::from_secs(60);

/// How many jobs of such a backlog are held for each call that the handler takes at once, until a run has shown how
/// long they take. Without this, a message of another type could expire in the broker meanwhile. The value is what
/// `LOOK_AHEAD` gives for runs of 10 s.
pub(super) const FIRST_LOOK_AHEAD: usize = 6;

/// The most that an automatic window holds beyond the jobs that run, unless more than this can run at once, as in
/// batches: it then holds one more for each of those. It bounds memory, and what a crash redelivers.
pub(super) const MAX_WAITING: usize = 1024;

/// The most deliveries that are held aside from a window, because they cannot be settled for now, as
/// when the broker does not take their copies. Each has a task that keeps trying.
pub(super) const MAX_SET_ASIDE: usize = 10_000;

/// A narrower window costs a new channel, so a window shrinks only after it has been too wide this long.
pub(super) const SHRINK_AFTER: Duration = Duration::from_secs(1);

/// How long a window of size 0 waits for the last jobs of the old window. Until those end, what was handed
/// back does not reach the queue. After this long, idle slots count for more than the order of those
/// deliveries.
pub(super) const REOPEN_AFTER: Duration = Duration::from_secs(2);

/// About what it costs to defer a job. A line that moves faster is soonest cleared by serving it.
pub(super) const DEFERRAL_COST: Duration = Duration::from_millis(3);

/// How far a line must fall behind one move per `DEFERRAL_COST` before it counts as slow. Deferring takes
/// processor time from the line, so it would keep slow a line that was slow only in its first moves.
pub(super) const WARM_UP_ALLOWANCE: Duration = Duration::from_millis(400);

/// The most replicas that are taken to share a line's backlog. The time in which others have the key does not
/// make a line slow, as they clear the backlog too. But they may not consume that queue, so at least
/// `1 / MAX_SHARERS` of the line's whole time counts.
pub(super) const MAX_SHARERS: u32 = 4;

/// The step of the broker's delay queues.
pub(super) const MIN_DEFERRAL: Duration = Duration::from_millis(100);

/// Nothing recalls a deferred job when its line speeds up or replicas are added. This bounds the harm.
pub(super) const MAX_DEFERRAL: Duration = Duration::from_secs(300);

/// The bounds of a deferral whose line stands still, so that nothing tells how long the wait will be.
pub(super) const GUESSED_DEFERRAL: (Duration, Duration) =
    (Duration::from_secs(1), Duration::from_secs(60));

/// A deferred job's expected wait is multiplied by this, so that the job is back before its line runs empty.
pub(super) const RETURN_EARLY: f64 = 0.75;

/// A line's pace is the mean over about this long, which spans many hand-overs between replicas.
pub(super) const PACE_MEMORY: Duration = Duration::from_secs(2);

/// A job is deferred for at most this many times as long as its line has been seen moving. The first
/// moves are often slow, and a pace taken from them would leave the key idle.
pub(super) const MAX_EXTRAPOLATION: u32 = 8;
