//! The types in which the dispatcher describes jobs to admission, and gets its decisions.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::job::BacklogId;

/// A list with an entry for each job of one call of a handler. Most calls have one job, and then the list
/// needs no allocation.
pub(crate) type PerJob<T> = SmallVec<[T; 1]>;

/// A moment, as the time since the Unix epoch. It never goes back.
pub(crate) type Time = Duration;
/// Numbers the deliveries in the order of their arrival.
pub(crate) type JobId = u64;
/// Numbers the lock requests, and so the groups.
pub(crate) type GroupId = u64;

/// A queue from which a replica takes deliveries: a work queue, or one of its overflow queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    /// The index of the work queue.
    pub queue: usize,
    /// The number of the overflow queue.
    pub overflow: Option<usize>,
}

impl Source {
    pub fn work_queue(queue: usize) -> Self {
        Self { queue, overflow: None }
    }
}

/// Orders jobs by age, the oldest first. A more urgent job counts as older, and a deferred job keeps its age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Age {
    pub priority: Reverse<u8>,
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
    /// How many calls the job's limit lets run at once in the whole fleet, if it bounds that.
    pub limit_running: Option<u32>,
    /// The job's tenant, if its queue has `fair_by`.
    pub tenant: Option<Arc<str>>,
    /// The job's priority, as far as its queue heeds that.
    pub priority: u8,
    /// The job has come from this replica's own sequencer, and is never set aside.
    pub is_local: bool,
    /// No other job may run beside this one.
    pub runs_alone: bool,
    /// When the job first arrived, if it has been deferred since.
    pub waiting_since: Option<Time>,
    /// How often the job has been deferred since then.
    pub deferrals: u32,
    /// When the job was set aside, if that is how it was last deferred.
    pub set_aside_at: Option<Time>,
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
    /// The queue has `fair_by`.
    pub is_fair: bool,
    /// The queue was declared with priorities, so that the broker delivers an urgent job first.
    pub has_priorities: bool,
    /// Jobs may be set aside in overflow queues. Without those, they go to the back of the queue itself.
    pub has_overflow_queues: bool,
}

/// How many slots the jobs of a queue could use now.
#[derive(Debug, PartialEq)]
pub(crate) struct UsableSlots {
    /// The slots for the jobs that this replica holds.
    pub held: u64,
    /// An estimate for the jobs that no replica holds.
    pub ready: u64,
}

/// The jobs of one tenant in a queue with `fair_by`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TenantLoad {
    pub tenant: Arc<str>,
    pub running: u64,
    /// How many of the tenant's jobs wait in this replica.
    pub held: u64,
    /// An estimate of how many wait in overflow queues.
    pub set_aside: u64,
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
    /// Replace the job with a copy at the back of its queue. It keeps its age, as it returns with `waiting_since`, the
    /// time of its first arrival.
    Defer {
        job: JobId,
        waiting_since: Time,
    },
    /// Defer the job `to` this overflow queue, or with `None` to the back of its queue. The copies must reach each
    /// overflow queue in the order of these actions.
    SetAside {
        job: JobId,
        to: Option<usize>,
        backlog: BacklogId,
        waiting_since: Time,
    },
    /// Declare and consume a queue's overflow queues, until there are this many.
    OpenOverflowQueues {
        queue: usize,
        count: usize,
    },
    /// Have the broker count the messages in an overflow queue.
    Count {
        queue: usize,
        overflow: usize,
    },
    /// Give the delivery back to the broker, after any resize before this.
    HandBack {
        job: JobId,
    },
    /// Widen the window to this size; or replace it with a narrower one, which begins empty.
    Resize {
        source: Source,
        window: usize,
    },
}
