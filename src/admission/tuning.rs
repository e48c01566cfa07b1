//! Admission's constants, each with its reason.
//!
//! A window is narrowed by replacing it: its size is set to 0, and a new one opens.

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
/// is held, to reach the other types' jobs further back in the queue. With `fair_by` the same holds for other tenants'
/// jobs. A replica that starts meanwhile gets none of it, which is why it is not more.
pub(super) const LOOK_AHEAD: Duration = Duration::from_secs(60);

/// How many jobs of such a backlog are held for each call that the handler takes at once, until a run has shown how
/// long they take. Without this, a message of another type could expire in the broker meanwhile. The value is what
/// `LOOK_AHEAD` gives for runs of 10 s, once rounded up.
pub(super) const FIRST_LOOK_AHEAD: usize = 8;

/// The most that an automatic window holds beyond the jobs that run, unless more than this can run at once, as in
/// batches: it then holds one more for each of those. It bounds memory, and what a crash redelivers.
pub(super) const MAX_WAITING: usize = 1024;

/// The most deliveries that are *held up*: they cannot be settled for now, as when the broker does not take
/// their copies, and take no room in their window. Each has a task that keeps trying.
pub(super) const MAX_HELD_UP: usize = 10_000;

/// A narrower window costs a new channel, so a window shrinks only after it has been too wide this long.
pub(super) const SHRINK_AFTER: Duration = Duration::from_secs(1);

/// How long a window of size 0 waits for the last jobs of the old window. Until those end, what was handed
/// back does not reach the queue. After this long, idle slots count for more than the order of those
/// deliveries.
pub(super) const REOPEN_AFTER: Duration = Duration::from_secs(2);

/// About how long it takes to read past a job by setting it aside. A window that moves faster is soonest cleared by
/// running its jobs.
pub(crate) const COPY_TIME: Duration = Duration::from_micros(200);

/// How far a crowded window must fall behind one job per `COPY_TIME` before jobs are set aside. A shorter stall of a
/// fast queue then costs no copies.
pub(super) const SLOW_AFTER: Duration = Duration::from_millis(100);

/// A backlog is *long*, and gets an overflow queue of its own, if it has one in so many of a window's deliveries. A
/// window thus has room for about as many long backlogs as there are overflow queues.
pub(crate) const LONG_BACKLOG_PART: usize = 32;

/// The fewest jobs of a long backlog, however narrow the window.
pub(crate) const MIN_LONG_BACKLOG: usize = 4;

/// When a long backlog is set aside, its oldest jobs keep one in so many of the window's deliveries. Those of all long
/// backlogs then fill at most half of the window.
pub(crate) const KEPT_PART: usize = 2 * LONG_BACKLOG_PART;

/// The overflow queues leave one in so many of a queue's bytes to the work queue, so that it can always be read.
pub(super) const WORK_QUEUE_PART: usize = 8;

/// How often a job is copied as soon as it is in the way. A job with several busy keys could otherwise go from the
/// overflow queue of one to that of another for ever.
pub(super) const MAX_PROMPT_COPIES: u32 = 2;

/// A line stands still once none of its jobs has started for this long, beyond the time that they take.
pub(super) const STANDSTILL: Duration = Duration::from_secs(1);

/// How often the messages in an overflow queue are counted while its window is full.
pub(super) const COUNT_PERIOD: Duration = Duration::from_millis(500);

/// What a tenant is charged for a job before any run has shown how long its jobs take.
pub(super) const GUESSED_RUN_TIME: Duration = Duration::from_millis(10);

/// The least time between two copies of a job that goes on waiting, by its age at the first of them. The time grows, so
/// that jobs which stay stuck cost little.
pub(super) fn pause_between_copies(age: Duration) -> Duration {
    (2 * age).clamp(Duration::from_secs(1), Duration::from_secs(60))
}
