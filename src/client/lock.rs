//! The jobs' lock, for any other code.

use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::{User, gethostname, getuid};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::Client;
use crate::config::{LEASE, Period};
use crate::error::{Error, ErrorKind};
use crate::job::Keys;
use crate::store::{LockRequest, Request, StoreError};

/// Keys to take together; see [`Client::lock`].
#[must_use]
pub struct Lock<'a> {
    client: &'a Client,
    write: Vec<String>,
    read: Vec<String>,
    lease: Duration,
    timeout: Option<Duration>,
    label: String,
}

impl Client {
    /// Prepares a request for keys. It stands in the same lines as jobs do.
    ///
    /// ```no_run
    /// # async fn example(client: leasehold::Client) -> Result<(), leasehold::Error> {
    /// # async fn export(fence: u64) {}
    /// let guard = client.lock().write("report").read("fees").acquire().await?;
    /// tokio::select! {
    ///     () = export(guard.fence()) => {}
    ///     () = guard.lost() => eprintln!("the lease is gone, so the export was stopped"),
    /// }
    /// guard.release().await;
    /// # Ok(()) }
    /// ```
    pub fn lock(&self) -> Lock<'_> {
        let (lease, label) = (*self.config().locks.lease, format!("(client) {}", this_process()));
        Lock { client: self, write: Vec::new(), read: Vec::new(), lease, timeout: None, label }
    }

    pub(super) fn check_key(&self, key: &str) -> Result<(), Error> {
        let longest = self.config().bounds.key_length;
        if (1..=longest.0).contains(&key.len()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a key must have from 1 byte to bounds.key_length, which is {longest}"
        )))
    }
}

/// Who and where we are, as in `ada@web-1 pid 4242`.
pub(crate) fn this_process() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let (uid, host) = (getuid(), gethostname().unwrap_or_default());
        let user = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
        format!("{user}@{} pid {}", host.display(), std::process::id())
    });
    &NAME
}

impl Lock<'_> {
    /// Adds a key to hold alone.
    pub fn write(mut self, key: impl Into<String>) -> Self {
        self.write.push(key.into());
        self
    }

    /// Adds a key to share with other readers.
    pub fn read(mut self, key: impl Into<String>) -> Self {
        self.read.push(key.into());
        self
    }

    /// Replaces the config's `locks.lease`.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Gives up, with [`ErrorKind::TimedOut`], if the keys are not granted in this time.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Says who is asking, for the list of locks: a kind, a space, and a detail.
    pub(crate) fn label(self, label: String) -> Self {
        Self { label, ..self }
    }

    /// Waits for all the keys. Dropping the future leaves the line.
    pub async fn acquire(self) -> Result<LockGuard, Error> {
        let (mut lease, fence) = self.into_lease().await?;
        let (release, released) = oneshot::channel::<()>();
        let (loss, lost) = watch::channel(None);
        let keeper = tokio::spawn(async move {
            let mut released = released;
            tokio::select! {
                _ = &mut released => {}
                gone_by = lease.keep() => {
                    loss.send_replace(Some(gone_by));
                    // The holder is still stopping, so what is left of the lease is not given away.
                    let _ = released.await;
                }
            }
            lease.release().await;
        });
        Ok(LockGuard { fence, lost, release, keeper })
    }

    /// The granted request, and its token.
    pub(super) async fn into_lease(self) -> Result<(Request, u64), Error> {
        let keys = Keys::new(self.write, self.read);
        let bounds = &self.client.config().bounds;
        if !(1..=bounds.keys).contains(&keys.len()) {
            return Err(Error::invalid(format!(
                "a lock needs from 1 key to bounds.keys, which is {}",
                bounds.keys
            )));
        }
        keys.iter().try_for_each(|key| self.client.check_key(key))?;
        if !LEASE.contains(&Period(self.lease)) {
            return Err(Error::invalid(format!(
                "a lease must be from {} to {}",
                LEASE.start(),
                LEASE.end()
            )));
        }
        let claim = LockRequest {
            label: self.label,
            lease: self.lease,
            keys: keys.into(),
            ..LockRequest::default()
        };
        let store = self.client.store().await?;
        let mut request = store.request(claim);
        // The first answer is always awaited, so that a timeout of zero means "if it is free".
        let started = Instant::now();
        match request.token().await {
            Ok(Some(token)) => return Ok((request, token)),
            Ok(None) | Err(StoreError::Paused(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let granted = async {
            loop {
                match request.token().await {
                    Ok(Some(token)) => return Ok((request, token)),
                    Ok(None) => {}
                    Err(error @ StoreError::Refused(_)) => return Err(error.into()),
                    Err(_) => store.up().await,
                }
            }
        };
        let left =
            self.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
        timeout(left, granted).await.map_err(|_| {
            Error::new(
                ErrorKind::TimedOut,
                "timed out waiting for the keys; `lock list` shows who holds them",
            )
        })?
    }
}

/// Granted keys, whose lease is renewed in the background. Dropping it releases them.
#[derive(Debug)]
#[must_use]
pub struct LockGuard {
    fence: u64,
    /// Once lost, the time by which the holder must be gone.
    lost: watch::Receiver<Option<Instant>>,
    release: oneshot::Sender<()>,
    keeper: JoinHandle<()>,
}

impl LockGuard {
    /// The fencing token: higher than that of every earlier grant, and below 2^53.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Resolves when the lease cannot be renewed, normally a little before anybody else can get the
    /// keys. Stop all work that relies on them at once.
    pub async fn lost(&self) {
        self.gone_by().await;
    }

    pub(crate) async fn gone_by(&self) -> Instant {
        let mut lost = self.lost.clone();
        lost.wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|time| *time)
            .unwrap_or_else(Instant::now)
    }

    /// Releases the keys, and waits to hear so. If Redis cannot be told, the lease lapses.
    pub async fn release(self) {
        drop(self.release);
        let _ = self.keeper.await;
    }
}
