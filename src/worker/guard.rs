//! The crash-loop guard: finding the job that keeps killing the daemon.
//!
//! A redelivered message is marked while it runs, so a mark that stays behind means a crash; a
//! restart or an outage leaves none. One with two such marks may only have been a neighbour, so it
//! is rerun alone, and then each crash is its own. A large body is marked in the same way while it
//! is decoded, which comes before any run. Marks are kept in Redis, or without one in the
//! temporary directory. They are best effort: no job waits for them or fails over them.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::warn;

use crate::broker::Delivery;
use crate::job::{DeathCause, DeathReason, random_id};
use crate::store::Store;

/// How long a suspect waits to learn whether another replica's run of it has crashed too.
pub(super) const VERDICT_WAIT: Duration = Duration::from_millis(500);
const CRASHES_TO_SUSPECT: usize = 2;
pub(super) const CRASHES_TO_CONVICT: u32 = 3;

#[derive(Clone)]
pub(super) enum Guard {
    Redis(Store),
    /// A directory for each message, with a file for each run. A live run keeps its file locked.
    Files(PathBuf),
}

/// What a message's marks say of it.
pub(super) struct Suspicion {
    fingerprint: String,
    crashes: usize,
    /// Those in which it ran alone.
    caused: u32,
    /// Those are enough to convict it.
    has_enough: bool,
    /// One of those runs may still be going on.
    is_live: bool,
}

pub(super) enum Verdict {
    MayRun,
    /// A conviction waits until each run is known to have died, or one has finished.
    Undecided,
    Convicted(DeathCause),
}

impl Suspicion {
    pub fn must_run_alone(&self) -> bool {
        self.crashes >= CRASHES_TO_SUSPECT
    }

    pub fn crashes_caused(&self) -> u32 {
        self.caused
    }

    pub fn verdict(&self) -> Verdict {
        let error = || {
            format!(
                "the daemon died {} times while this job ran, the last {} with no other running",
                self.crashes, self.caused
            )
        };
        match (self.has_enough, self.is_live) {
            (false, _) => Verdict::MayRun,
            (true, true) => Verdict::Undecided,
            (true, false) => Verdict::Convicted(DeathCause::new(DeathReason::Crashed, error())),
        }
    }
}

/// A run that has begun and not ended.
struct Unfinished {
    alone: bool,
    /// Its daemon may be alive: with a copy of the message, or with its twin.
    live: bool,
}

/// Stays behind unless it is cleared.
pub(super) struct Mark<'a> {
    guard: &'a Guard,
    fingerprint: &'a str,
    _lock: Option<File>,
}

impl Mark<'_> {
    /// The daemon has survived the job, which clears it of earlier crashes too.
    pub async fn clear(self) {
        self.guard.clear(self.fingerprint).await;
    }
}

impl Guard {
    pub fn new(store: Option<Store>, namespace: &str) -> Self {
        let directory =
            format!("leasehold-{}-{}", nix::unistd::getuid(), namespace.replace('/', "_"));
        store.map_or_else(|| Self::Files(std::env::temp_dir().join(directory)), Self::Redis)
    }

    pub async fn assess(&self, fingerprint: String, attempts_left: u32) -> Suspicion {
        let enough = attempts_left.clamp(1, CRASHES_TO_CONVICT);
        let runs = self.unfinished(&fingerprint).await;
        let caused = runs.iter().filter(|run| run.alone).count() as u32;
        let (has_enough, is_live) =
            (caused >= enough, runs.iter().any(|run| run.alone && run.live));
        Suspicion { fingerprint, crashes: runs.len(), caused, has_enough, is_live }
    }

    async fn unfinished(&self, fingerprint: &str) -> Vec<Unfinished> {
        let mut runs = Vec::new();
        match self {
            Self::Redis(store) => {
                let marks = store.read_marks(fingerprint).await.unwrap_or_default();
                for (session, alone) in
                    marks.into_iter().filter(|(session, _)| session != store.session_id())
                {
                    runs.push(Unfinished {
                        alone,
                        live: alone && store.is_reporting(&session).await.unwrap_or(true),
                    });
                }
            }
            Self::Files(root) => {
                let paths = fs::read_dir(root.join(fingerprint))
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path());
                let is_over = |path: &PathBuf| {
                    File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
                };
                let is_alone = |path: PathBuf| path.extension().is_some_and(|kind| kind == "alone");
                runs.extend(
                    paths
                        .filter(is_over)
                        .map(|path| Unfinished { alone: is_alone(path), live: false }),
                );
            }
        }
        runs
    }

    /// Clears a convicted message's marks once its dead letter stands, so that a replay starts afresh.
    pub fn clear_after_ack(&self, suspicion: Suspicion, delivery: &mut Delivery) {
        let guard = self.clone();
        delivery.on_ack_received(move || {
            tokio::spawn(async move { guard.clear(&suspicion.fingerprint).await });
        });
    }

    /// Marks a run of the job.
    pub async fn mark<'a>(&'a self, suspicion: &'a Suspicion) -> Mark<'a> {
        if suspicion.must_run_alone() {
            warn!(
                crashes = suspicion.crashes,
                "this job was running in repeated crashes, so it now runs alone"
            );
        }
        self.set_mark(&suspicion.fingerprint, suspicion.must_run_alone()).await
    }

    /// Marks the decoding of a body, beside which no other is decoded.
    pub async fn mark_decoding<'a>(&'a self, suspicion: &'a Suspicion) -> Mark<'a> {
        self.set_mark(&suspicion.fingerprint, true).await
    }

    async fn set_mark<'a>(&'a self, fingerprint: &'a str, alone: bool) -> Mark<'a> {
        let lock = match self {
            Self::Redis(store) => {
                let _ = store.mark(fingerprint, alone).await;
                None
            }
            Self::Files(root) => mark_file(&root.join(fingerprint), alone)
                .inspect_err(|error| {
                    warn!(
                        "the crash-loop guard cannot write to {}: {error}; set TMPDIR",
                        root.display()
                    )
                })
                .ok(),
        };
        Mark { guard: self, fingerprint, _lock: lock }
    }

    async fn clear(&self, fingerprint: &str) {
        match self {
            Self::Redis(store) => drop(store.clear_marks(fingerprint).await),
            Self::Files(root) => drop(fs::remove_dir_all(root.join(fingerprint))),
        }
    }
}

fn mark_file(directory: &Path, alone: bool) -> std::io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let file = File::create_new(directory.join(random_id()).with_extension(if alone {
        "alone"
    } else {
        "shared"
    }))?;
    file.lock()?;
    Ok(file)
}
