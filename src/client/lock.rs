//! Lets code outside a job take the same locks as jobs do.

use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::{User, gethostname, getuid};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::Client;
use crate::config::{LEASE_RANGE, Period};
use crate::error::{Error, ErrorKind};
use crate::job::Keys;
use crate::store::{LockRequest, SingleLock, StoreError};

/// A set of keys to lock together; see [`Client::lock`].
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
    /// Prepares a request for keys. The request waits in the same lines as jobs do.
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
        let lease = *self.config().locks.lease;
        let label = format!("(client) {}", this_process());
        Lock { client: self, write: Vec::new(), read: Vec::new(), lease, timeout: None, label }
    }
}

/// Names this process by its user, host and pid, as in `ada@web-1 pid 4242`.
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

    /// Sets the name under which `lock list` shows this request: a kind, a space, and a detail.
    pub(crate) fn label(self, label: String) -> Self {
        Self { label, ..self }
    }

    /// Waits for all the keys. Dropping the future leaves the line.
    pub async fn acquire(self) -> Result<LockGuard, Error> {
        let (mut lease, fence) = self.into_lease().await?;
        let (release, mut released) = oneshot::channel::<()>();
        let (lost_sender, lost) = watch::channel(None);
        let renewal_task = tokio::spawn(async move {
            tokio::select! {
                _ = &mut released => {}
                deadline = lease.keep_renewing() => {
                    lost_sender.send_replace(Some(deadline));
                    // The holder is still stopping its work, so do not release the rest of the lease yet.
                    let _ = released.await;
                }
            }
            lease.release().await;
        });
        Ok(LockGuard { fence, lost, release, renewal_task })
    }

    /// Waits for the keys, and returns the granted request with its fencing token.
    pub(super) async fn into_lease(self) -> Result<(SingleLock, u64), Error> {
        let keys = Keys::new(self.write, self.read);
        let bounds = &self.client.config().bounds;
        if !(1..=bounds.keys).contains(&keys.len()) {
            let rule = format!("a lock needs from 1 key to bounds.keys, which is {}", bounds.keys);
            return Err(Error::invalid(rule));
        }
        keys.iter().try_for_each(|key| self.client.check_key(key))?;
        if !LEASE_RANGE.contains(&Period(self.lease)) {
            let (min, max) = (LEASE_RANGE.start(), LEASE_RANGE.end());
            return Err(Error::invalid(format!("a lease must be from {min} to {max}")));
        }
        let Self { label, lease, .. } = self;
        let lock_request = LockRequest { label, lease, keys: keys.into(), ..Default::default() };
        let store = self.client.store().await?;
        let mut request = store.single_lock(lock_request);
        // The first answer is always awaited, so that a timeout of zero means "if it is free".
        let started = Instant::now();
        // With no token the request waits in line.
        match request.token().await {
            Ok(Some(token)) => return Ok((request, token)),
            Ok(None) | Err(StoreError::GrantsSuspended(_)) => {}
            Err(error) => return Err(error.into()),
        }
        let granted = async {
            loop {
                match request.token().await {
                    Ok(Some(token)) => return Ok((request, token)),
                    Ok(None) => {}
                    // A refusal would only be repeated. After any other error we ask again once Redis is up.
                    Err(error @ StoreError::Refused(_)) => return Err(error.into()),
                    Err(_) => store.up().await,
                }
            }
        };
        let time_left =
            self.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
        let message = "timed out waiting for the keys; `lock list` shows who holds them";
        timeout(time_left, granted).await.map_err(|_| Error::new(ErrorKind::TimedOut, message))?
    }
}

/// A set of granted keys, whose lease is renewed in the background. Dropping it releases them.
#[derive(Debug)]
#[must_use]
pub struct LockGuard {
    fence: u64,
    /// Holds the time by which the holder must have stopped, once the lease is lost.
    lost: watch::Receiver<Option<Instant>>,
    /// Dropping this sender makes the renewal task release the keys.
    release: oneshot::Sender<()>,
    renewal_task: JoinHandle<()>,
}

impl LockGuard {
    /// The fencing token: higher than that of every earlier grant, and below 2^53.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Resolves when the lease cannot be renewed, normally a little before anybody else can get the
    /// keys. Stop all work that relies on them at once.
    pub async fn lost(&self) {
        self.stop_deadline().await;
    }

    /// Waits until the lease is lost, and returns the time by which the holder must have stopped.
    pub(crate) async fn stop_deadline(&self) -> Instant {
        let mut lost = self.lost.clone();
        let deadline = lost.wait_for(Option::is_some).await.ok().and_then(|deadline| *deadline);
        deadline.unwrap_or_else(Instant::now)
    }

    /// Releases the keys, and waits for Redis to confirm. If Redis is unreachable, the lease
    /// expires.
    pub async fn release(self) {
        drop(self.release);
        let _ = self.renewal_task.await;
    }
}
