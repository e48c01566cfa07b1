//! The types in which the dispatcher describes jobs to admission, and gets its decisions.

use std::time::Duration;

use smallvec::SmallVec;

/// A list with an entry for each job of one call of a handler. Most calls have one job, and then the list
/// needs no allocation.
pub(crate) type PerJob<T> = SmallVec<[T; 1]>;

/// A moment, as the time since the Unix epoch. It never goes back.
pub(crate) type Time = Duration;
/// Numbers the deliveries in the order of their arrival.
pub(crate) type JobId = u64;
/// Numbers the lock requests, and so the groups.
pub(crate) type GroupId = u64;

/// Orders jobs by age, the oldest first. A deferred job keeps its age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Age {
    pub since: Time,
    pub job: JobId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// A write key.
    Exclusive,
    /// A read key, or a limit.
    Shared,
}

/// What a job must have before it can run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    /// The index of the job's type in [`Settings::types`].
    pub job_type: usize,
    pub locks: Vec<(String, Mode)>,
    pub needs_redis: bool,
    /// The job has `commit = "grouped"`.
    pub grouped: bool,
    /// The most jobs that the job's batch may have, or 0 if its type has no batches.
    pub max_batch_size: usize,
    /// The last of `locks` is a limit.
    pub has_limit: bool,
    /// No other job may run beside this one.
    pub runs_alone: bool,
    /// When the job first arrived, if it has been deferred since.
    pub waiting_since: Option<Time>,
    /// After this long in a line, the job is deferred.
    pub max_wait: Duration,
    /// After this long the broker's ack timeout is near, and the delivery is replaced with a copy.
    pub max_hold: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// How many jobs may run at once.
    pub pool: usize,
    /// How many calls each handler can take at once. A batch is one call.
    pub handlers: Vec<usize>,
    pub types: Vec<TypeSettings>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TypeSettings {
    /// The index of the type's queue.
    pub queue: usize,
    /// The index of the type's handler in [`Settings::handlers`].
    pub handler: usize,
    /// How many slots the type may use at once.
    pub slots: usize,
    pub needs_redis: bool,
    pub batch: Option<BatchSettings>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchSettings {
    pub size: usize,
    /// How long a job waits for others to fill its batch.
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueSettings {
    /// `None` lets the window follow the work.
    pub prefetch: Option<usize>,
    /// How many bytes of bodies may be held.
    pub budget: usize,
    /// The size of the largest body that can come.
    pub largest_body: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RunResult {
    /// The job has something to commit.
    Succeeded,
    /// The job changes nothing, and is to be settled.
    Failed,
    Cancelled,
    /// The run counts for nothing, and the job runs again.
    Repeat,
    /// The job's batch has failed as a whole, and the job runs again in a smaller one.
    Split,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CommitResult {
    Committed,
    /// Nothing was written, through no fault of the jobs.
    Repeat,
    /// Nothing was written, on account of one of the jobs.
    Refused,
}

/// What the dispatcher is to do. Actions must be carried out in the order in which they are returned.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// Ask Redis for a job's locks. `keeps` has the indexes of the locks that the replica has just had and
    /// may keep, even if other replicas wait for them.
    RequestLocks {
        group: GroupId,
        job: JobId,
        keeps: Vec<usize>,
    },
    /// Add these jobs' locks to the group's, in order, for as long as they are free.
    Extend {
        group: GroupId,
        jobs: Vec<JobId>,
    },
    /// Run these jobs in one call of their handler. That is one job, unless they have `batch`.
    Start {
        jobs: PerJob<JobId>,
        /// The group is `None` for jobs that need nothing of Redis.
        group: Option<GroupId>,
        /// How long the first job waited for its locks, here and in Redis.
        lock_wait: Duration,
    },
    /// Commit these jobs in one step, and release all locks but those of `except`, a job of the
    /// group that still runs.
    Commit {
        group: GroupId,
        jobs: Vec<JobId>,
        except: Option<JobId>,
    },
    Release {
        group: GroupId,
    },
    /// Leave the locks to lapse, as a handler may still be at work.
    Abandon {
        group: GroupId,
    },
    /// Admission is done with the job, so carry out its outcome.
    Settle {
        job: JobId,
    },
    /// Have the job wait in the broker. It keeps its age, as it returns with `waiting_since`, the time of its first
    /// arrival.
    Defer {
        job: JobId,
        delay: Duration,
        waiting_since: Time,
    },
    /// Give the delivery back to the broker, after any resize before this.
    HandBack {
        job: JobId,
    },
    /// Widen the window to this size; or replace it with a narrower one, which begins empty.
    Resize {
        queue: usize,
        window: usize,
    },
}
