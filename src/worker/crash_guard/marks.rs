//! The crash guard's marks, and what they say of a message. They are kept in Redis, or without Redis in
//! the temporary directory. They are best effort: if they cannot be read or written, the job runs without them.
//!
//! A *mark* is set while a redelivered job runs, and is cleared afterwards. So one that stays tells of a crash.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use crate::broker::Delivery;
use crate::job::{DeathReason, FailureCause, random_id};
use crate::store::Store;

/// The pause between two looks at whether another replica's run of a job has crashed too.
pub(in crate::worker) const VERDICT_WAIT: Duration = Duration::from_millis(500);
/// A job that was running alone in this many crashes becomes a dead letter.
pub(in crate::worker) const MAX_CRASHES: u32 = 3;
/// A job that was running in this many crashes runs alone.
const CRASHES_TO_RUN_ALONE: usize = 2;

/// Where the marks are kept.
#[derive(Clone)]
pub(in crate::worker) enum CrashGuard {
    Redis(Store),
    /// This folder has a folder for each message, with a file for each run. A live run keeps its file locked.
    Files(PathBuf),
}

/// What the marks that have stayed behind say of one message.
pub(in crate::worker) struct CrashHistory {
    /// A digest of the message, which names its marks.
    fingerprint: String,
    crashes: usize,
    /// The crashes in which no other job was running.
    pub crashes_alone: u32,
    max_crashes_alone: u32,
    /// One of the runs that count as `crashes_alone` may in fact still be going on.
    may_still_run: bool,
}

pub(in crate::worker) enum CrashVerdict {
    MayRun,
    /// The job has enough marks to be dead, but waits until each of those runs is known to have died.
    Undecided,
    Dead(FailureCause),
}

impl CrashHistory {
    pub fn must_run_alone(&self) -> bool {
        self.crashes >= CRASHES_TO_RUN_ALONE
    }

    pub fn verdict(&self) -> CrashVerdict {
        if self.crashes_alone < self.max_crashes_alone {
            return CrashVerdict::MayRun;
        }
        if self.may_still_run {
            return CrashVerdict::Undecided;
        }
        let error = format!(
            "the daemon died {} times while this job ran, the last {} with no other running",
            self.crashes, self.crashes_alone
        );
        CrashVerdict::Dead(FailureCause::new(DeathReason::Crashed, error))
    }
}

/// The mark of a run that is going on. It stays behind unless it is cleared.
pub(in crate::worker) struct CrashMark<'a> {
    guard: &'a CrashGuard,
    fingerprint: &'a str,
    _locked_file: Option<File>,
}

impl CrashMark<'_> {
    /// Clears all marks of the message, as the daemon has survived it.
    pub async fn clear(self) {
        self.guard.clear(self.fingerprint).await;
    }
}

impl CrashGuard {
    pub fn new(store: Option<Store>, namespace: &str) -> Self {
        let folder = format!("leasehold-{}-{}", nix::unistd::getuid(), namespace.replace('/', "_"));
        store.map_or_else(|| Self::Files(std::env::temp_dir().join(folder)), Self::Redis)
    }

    /// Each crash in which the job ran alone spends an attempt, so a job with few `attempts_left` is dead before
    /// `MAX_CRASHES`.
    pub async fn read_history(&self, fingerprint: String, attempts_left: u32) -> CrashHistory {
        let (mut crashes, mut crashes_alone, mut may_still_run) = (0, 0, false);
        let mut count = |ran_alone: bool| {
            crashes += 1;
            crashes_alone += u32::from(ran_alone);
        };
        match self {
            Self::Redis(store) => {
                for (session, ran_alone) in store.read_marks(&fingerprint).await.unwrap_or_default()
                {
                    // A mark of our own session is no crash, as this process is alive.
                    if session != store.session_id() {
                        count(ran_alone);
                        // That replica may be alive, and running a copy or an equal message.
                        may_still_run |=
                            ran_alone && store.is_reporting(&session).await.unwrap_or(true);
                    }
                }
            }
            Self::Files(root) => {
                for entry in fs::read_dir(root.join(&fingerprint)).into_iter().flatten().flatten() {
                    let path = entry.path();
                    // A file that can be locked belongs to no live run.
                    if File::open(&path).is_ok_and(|file| file.try_lock_shared().is_ok()) {
                        count(path.extension().is_some_and(|kind| kind == "alone"));
                    }
                }
            }
        }
        let max_crashes_alone = attempts_left.clamp(1, MAX_CRASHES);
        CrashHistory { fingerprint, crashes, crashes_alone, max_crashes_alone, may_still_run }
    }

    /// Clears a dead message's marks once its dead letter stands, so that a replay starts afresh.
    pub fn clear_after_ack(&self, history: CrashHistory, delivery: &mut Delivery) {
        let guard = self.clone();
        delivery.on_ack_received(move || guard.clear_in_background(history.into()));
    }

    pub fn clear_in_background(&self, history: Arc<CrashHistory>) {
        let guard = self.clone();
        tokio::spawn(async move { guard.clear(&history.fingerprint).await });
    }

    pub async fn mark_run<'a>(&'a self, history: &'a CrashHistory) -> CrashMark<'a> {
        if history.must_run_alone() {
            warn!(
                crashes = history.crashes,
                "this job was running in repeated crashes, so it now runs alone"
            );
        }
        self.set_mark(&history.fingerprint, history.must_run_alone()).await
    }

    /// Marks the decoding of a body. The caller sees to it that no other body is decoded meanwhile.
    pub async fn mark_decoding<'a>(&'a self, history: &'a CrashHistory) -> CrashMark<'a> {
        let is_alone = true;
        self.set_mark(&history.fingerprint, is_alone).await
    }

    async fn set_mark<'a>(&'a self, fingerprint: &'a str, is_alone: bool) -> CrashMark<'a> {
        let mut locked_file = None;
        match self {
            Self::Redis(store) => drop(store.mark(fingerprint, is_alone).await),
            Self::Files(root) => match create_locked_file(&root.join(fingerprint), is_alone) {
                Ok(file) => locked_file = Some(file),
                Err(error) => warn!(
                    "the crash-loop guard cannot write to {}: {error}; set TMPDIR",
                    root.display()
                ),
            },
        }
        CrashMark { guard: self, fingerprint, _locked_file: locked_file }
    }

    async fn clear(&self, fingerprint: &str) {
        match self {
            Self::Redis(store) => drop(store.clear_marks(fingerprint).await),
            Self::Files(root) => drop(fs::remove_dir_all(root.join(fingerprint))),
        }
    }
}

fn create_locked_file(folder: &Path, is_alone: bool) -> std::io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let extension = if is_alone { "alone" } else { "shared" };
    let file = File::create_new(folder.join(random_id()).with_extension(extension))?;
    file.lock()?;
    Ok(file)
}
