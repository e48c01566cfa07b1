//! [`LockClient`], which makes one caller's lock requests: it acquires, waits, renews, commits and
//! releases.
//!
//! All operations that are ready go to Redis as one call, and the next call starts when that one
//! returns. So an idle caller pays no delay, and under load a job costs a fraction of a round trip. A
//! call that fails may have run: a commit or a release is then repeated, while a new request is
//! released and never repeated.
//!
//! `tracked.rs` has the state of one request, `answers.rs` handles replies and notices, and `receipts.rs`
//! adds receipt updates to the calls.

mod answers;
mod receipts;
mod tracked;

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use self::tracked::{Phase, TrackedRequest};
use super::commit::Commit;
use super::event::LockEvent;
use super::request::LockRequest;
use crate::config::WaitForReplicas;
use crate::store::checkpoints::{CheckpointDiscard, CheckpointWrite};
use crate::store::durability::position::Position;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::receipts::updates::ReceiptUpdate;
use crate::store::script::call::ScriptCall;
use crate::store::script::call::commit::GrantedRequest;
use crate::store::script::reply::{ScriptAnswer, milliseconds};
use crate::store::session::health::Health;
use crate::store::session::{CallResult, Session};

/// The caller chooses the id of each request, and never uses one twice.
pub(crate) type RequestId = u64;

/// Renewals go before all other operations, but one call has at most this many.
const MAX_RENEWALS: usize = 128;
/// The timer is set this far ahead while no request is due.
const IDLE_TIMER: Duration = Duration::from_secs(3600);

enum Operation {
    /// `keys` counts the keys whose state comes with the grant.
    Acquire {
        keeps: Vec<usize>,
        keys: usize,
    },
    Renew,
    Extend(Vec<Arc<LockRequest>>),
    Commit(Commit),
    /// `locks` counts the request's locks, which count towards the size of a call.
    Release {
        locks: usize,
        checkpoint: Option<Box<CheckpointWrite>>,
        discard: Option<CheckpointDiscard>,
    },
}

/// A client of the lock table. It makes progress only while `next` is being polled.
pub(crate) struct LockClient {
    store: Store,
    /// The session routes notices by this name. The owner of each request is `<name>.<request id>`.
    name: String,
    state_bound: usize,
    requests: FxHashMap<RequestId, TrackedRequest>,
    unsent: VecDeque<(RequestId, Operation)>,
    renewals: VecDeque<RequestId>,
    /// The lines in Redis that had more waiters to serve than one call may. The next call goes on with them.
    unfinished_lines: Vec<String>,
    /// This client sends the session's receipt updates, which only one client may do.
    sends_receipts: bool,
    /// The time at which the unsent receipt updates get a call of their own.
    receipts_due: Option<Instant>,
    sent_receipts: Vec<ReceiptUpdate>,
    /// Every write that the events so far depend on was made at or before this position.
    position: Position,
    call: Option<BoxFuture<'static, Result<CallResult, StoreError>>>,
    /// The operations of the call that is under way.
    sent: Vec<(RequestId, Operation)>,
    sent_at: Instant,
    notices: mpsc::UnboundedReceiver<ScriptAnswer>,
    /// Notices that overtook the answer to their request's own operation.
    early_notices: Vec<ScriptAnswer>,
    health: watch::Receiver<Health>,
    /// The timer fires no later than the first request is due.
    timer: Pin<Box<Sleep>>,
    events: Vec<(RequestId, LockEvent)>,
}

impl Store {
    /// `state_bound` is the most bytes of state that one request may be granted.
    pub(super) fn lock_client(&self, state_bound: usize) -> LockClient {
        let session = &self.0.session;
        let (name, notices) = session.add_listener();
        LockClient {
            store: self.clone(),
            name,
            state_bound,
            requests: FxHashMap::default(),
            unsent: VecDeque::new(),
            renewals: VecDeque::new(),
            unfinished_lines: Vec::new(),
            sends_receipts: false,
            receipts_due: None,
            sent_receipts: Vec::new(),
            position: Position::default(),
            call: None,
            sent: Vec::new(),
            sent_at: Instant::now(),
            notices,
            early_notices: Vec::new(),
            health: session.health.subscribe(),
            timer: Box::pin(sleep(IDLE_TIMER)),
            events: Vec::new(),
        }
    }

    /// Makes the lock client for the worker's jobs, which also sends the session's receipt updates.
    pub fn lock_client_for_jobs(&self, state_bound: usize) -> LockClient {
        let mut client = self.lock_client(state_bound);
        client.sends_receipts = true;
        client
    }
}

impl Drop for LockClient {
    fn drop(&mut self) {
        self.session().remove_listener(&self.name);
    }
}

impl LockClient {
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The position that Redis's replicas must confirm before anything may depend on the events so far.
    pub fn position(&self) -> Position {
        self.position
    }

    /// `keeps` has the indexes of the write locks that the caller has just held, and takes again ahead of any waiter.
    pub fn acquire(&mut self, id: RequestId, request: Arc<LockRequest>, keeps: Vec<usize>) {
        // If Redis forgets its locks, it grants none until the longest lease has run out. That may exceed the config's,
        // as a replica's leases can be tuned while it runs, and a program that uses `crate::client` chooses its own.
        self.session().longest_lease.fetch_max(milliseconds(request.lease), Ordering::Relaxed);
        let keys = if request.with_state { request.keys.len() } else { 0 };
        // `sent_at` is only a placeholder here. The request's first answer sets the time from which its lease counts.
        self.requests.insert(id, TrackedRequest::new(self.owner(id), request, self.sent_at));
        self.unsent.push_back((id, Operation::Acquire { keeps, keys }));
    }

    /// Adds the locks of jobs that are to run under a granted request.
    pub fn extend(&mut self, id: RequestId, followers: Vec<Arc<LockRequest>>) {
        if let Some(tracked) = self.requests.get_mut(&id) {
            tracked.is_group = true;
            tracked.locks += followers.iter().map(|request| request.lock_count()).sum::<usize>();
        }
        self.unsent.push_back((id, Operation::Extend(followers)));
    }

    /// Saves a checkpoint under a granted request, with a renewal that is sent at once, or else with the release. It
    /// replaces one that is still unsaved, and is dropped if the lease has ended.
    pub fn save_checkpoint(&mut self, id: RequestId, checkpoint: CheckpointWrite) {
        let Some(tracked) = self.requests.get_mut(&id) else { return };
        (tracked.unsaved_checkpoint, tracked.is_checkpoint_sent) = (Some(checkpoint.into()), false);
        let now = Instant::now();
        tracked.renew_by(now);
        self.timer.as_mut().reset(now);
    }

    /// Has the request's release discard a checkpoint, before anybody else can have its locks.
    pub fn discard_checkpoint_on_release(&mut self, id: RequestId, discard: CheckpointDiscard) {
        if let Some(tracked) = self.requests.get_mut(&id) {
            tracked.discard = Some(discard);
        }
    }

    /// Commits under a granted request. The outcome comes as an event, however long Redis takes to tell
    /// it.
    pub fn commit(&mut self, id: RequestId, commit: Commit) {
        self.unsent.push_back((id, Operation::Commit(commit)));
    }

    /// Ends a request, whether it waits or holds. The request has no further events.
    pub fn release(&mut self, id: RequestId) {
        if let Some(tracked) = self.requests.remove(&id)
            // Redis knows nothing of a request that has not been sent yet.
            && (tracked.is_in_call || tracked.phase != Phase::Requested)
        {
            let TrackedRequest { locks, unsaved_checkpoint: checkpoint, discard, .. } = tracked;
            self.unsent.push_back((id, Operation::Release { locks, checkpoint, discard }));
        }
    }

    /// Ends a request here and tells Redis nothing. Either Redis has ended it already, or its lease is left to expire,
    /// which protects a holder that may still be at work.
    pub fn forget_without_release(&mut self, id: RequestId) {
        self.requests.remove(&id);
    }

    /// Waits for events. This is cancel safe.
    pub async fn next(&mut self) -> Vec<(RequestId, LockEvent)> {
        loop {
            let events = self.take_events(Instant::now());
            if !events.is_empty() {
                return events;
            }
            self.poll_once().await;
        }
    }

    /// Takes the events that there are now. A process that was frozen learns here that its leases are
    /// over.
    pub fn take_events(&mut self, now: Instant) -> Vec<(RequestId, LockEvent)> {
        if self.timer.deadline() <= now {
            self.check_leases(now);
        }
        std::mem::take(&mut self.events)
    }

    /// Sends what is ready, if no call is under way. Redis then works while the caller does.
    pub async fn send_now(&mut self) {
        if self.call.is_none() && self.has_work() {
            self.poll_once().now_or_never();
            // The connection's task may have to share this thread.
            yield_now().await;
        }
    }

    /// Resolves once all that was sent has been answered, or Redis is not available.
    pub async fn flush(&mut self) {
        self.receipts_due = self.has_receipts().then(Instant::now);
        while self.call.is_some()
            || (!self.unsent.is_empty() || self.has_receipts()) && self.store.connection().is_ok()
        {
            self.poll_once().await;
            self.take_events(Instant::now());
        }
    }

    fn session(&self) -> &Arc<Session> {
        &self.store.0.session
    }

    fn owner(&self, id: RequestId) -> String {
        format!("{}.{id:x}", self.name)
    }

    fn id_of(&self, owner: &str) -> Option<RequestId> {
        let (_, id) = owner.rsplit_once('.').filter(|(name, _)| *name == self.name)?;
        RequestId::from_str_radix(id, 16).ok()
    }

    /// Starts a call if one is due, and waits for one thing to happen.
    async fn poll_once(&mut self) {
        if self.call.is_none() {
            self.start_call();
        }
        if !self.events.is_empty() {
            return;
        }
        let is_idle = self.call.is_none();
        let receipts_due = self.receipts_due.filter(|_| is_idle && self.store.connection().is_ok());
        let has_work = self.has_work();
        let receipts = &self.store.0.session.receipts;
        tokio::select! {
            biased;
            Some(result) = OptionFuture::from(self.call.as_mut()) => self.end_call(result),
            Some(notice) = self.notices.recv() => {
                let is_in_reply = false;
                self.on_notice(notice, is_in_reply);
            }
            _ = self.health.changed(), if is_idle && has_work => {}
            () = receipts.changed.notified(), if self.sends_receipts => self.plan_receipts(),
            Some(()) = OptionFuture::from(receipts_due.map(sleep_until)) => {}
            () = &mut self.timer => {}
        }
    }

    fn has_work(&self) -> bool {
        !(self.unsent.is_empty() && self.renewals.is_empty() && self.unfinished_lines.is_empty())
            || self.receipts_due.is_some_and(|due| due <= Instant::now())
    }

    /// Whether the call must wait for Redis's replicas. If the config gives a number of them, no answer
    /// counts until they have it. With "auto", a grant or a commit lets jobs go on at once, but a lease
    /// must not be counted from an unconfirmed renewal.
    fn awaits_replicas(&self) -> bool {
        let renews_lease = |(id, operation): &(RequestId, Operation)| {
            matches!(operation, Operation::Renew)
                && self.requests.get(id).is_some_and(|tracked| tracked.phase == Phase::Holding)
        };
        self.waits_for_grants() || self.sent.iter().any(renews_lease)
    }

    /// Whether a grant counts only once Redis's replicas have it. A job can delay its ack instead, but
    /// other callers have no ack. And a primary whose replicas are silent may have been replaced, so
    /// its grants are of no use.
    fn waits_for_grants(&self) -> bool {
        match self.session().config.wait_for_replicas {
            // Only the client for jobs sends receipts.
            WaitForReplicas::Auto => !self.sends_receipts || self.health.borrow().has_shortfall(),
            WaitForReplicas::Count(count) => count > 0,
        }
    }

    /// Finds the leases that are ending, and those to renew.
    fn check_leases(&mut self, now: Instant) {
        let mut next = now + IDLE_TIMER;
        for (&id, tracked) in &mut self.requests {
            if tracked.stop_at().is_some_and(|time| time <= now) {
                (tracked.phase, tracked.renew_at) = (Phase::Expiring, None);
                self.events.push((id, LockEvent::Expiring(tracked.gone_by())));
            }
            if tracked.renew_at.take_if(|time| *time <= now).is_some() {
                self.renewals.push_back(id);
            }
            next = next.min(tracked.due_at().unwrap_or(next));
        }
        self.timer.as_mut().reset(next);
    }

    fn start_call(&mut self) {
        if !self.has_work() {
            return;
        }
        let connected = self.health.borrow_and_update().connection().map(drop);
        if let Err(error) = connected {
            for (id, operation) in std::mem::take(&mut self.unsent) {
                self.on_failure(id, operation, &error);
            }
            return;
        }
        let session = self.session().clone();
        let mut call = ScriptCall::new(&session.prefix);
        self.add_receipts(&mut call);
        while self.sent.len() < MAX_RENEWALS
            && !call.is_full()
            && let Some(id) = self.renewals.pop_front()
        {
            self.add(&mut call, id, Operation::Renew);
        }
        let renewals = self.sent.len();
        while let Some((id, operation)) = self.unsent.pop_front() {
            // Every call takes at least one unsent operation, so that renewals cannot keep a commit
            // back for good.
            let is_full = call.is_full() && self.sent.len() > renewals;
            // A call may have only one operation for each request.
            if is_full || self.requests.get(&id).is_some_and(|tracked| tracked.is_in_call) {
                self.unsent.push_front((id, operation));
                break;
            }
            self.add(&mut call, id, operation);
        }
        let call = call.finish(&std::mem::take(&mut self.unfinished_lines));
        let bound = self.state_bound;
        self.sent_at = Instant::now();
        let awaits_replicas = self.awaits_replicas();
        self.call = Some(async move { session.call(call, bound, awaits_replicas).await }.boxed());
    }

    fn add(&mut self, call: &mut ScriptCall, id: RequestId, operation: Operation) {
        if let Operation::Release { locks, checkpoint, discard } = &operation {
            call.count_locks(*locks);
            call.release(&self.owner(id), checkpoint.as_deref(), discard.as_ref());
        } else {
            let Some(tracked) = self.requests.get_mut(&id) else { return };
            tracked.is_in_call = true;
            call.count_locks(tracked.locks);
            let TrackedRequest { owner, request, token, versions, is_group, .. } = &*tracked;
            match &operation {
                Operation::Acquire { keeps, .. } => call.acquire(owner, request, keeps),
                Operation::Extend(followers) => call.extend(owner, request, followers),
                Operation::Commit(commit) => {
                    let (token, is_group) = (*token, *is_group);
                    let granted = GrantedRequest { owner, request, token, versions, is_group };
                    call.commit(&granted, commit);
                }
                _ => {
                    // A large state comes in pages, and each renewal fetches the next.
                    let received = tracked.partial_state.len();
                    let partial = (received > 0).then_some((*token, received));
                    let checkpoint = tracked.unsaved_checkpoint.as_deref();
                    call.renew(owner, tracked.phase == Phase::Waiting, partial, checkpoint);
                    tracked.is_checkpoint_sent = true;
                }
            }
        }
        self.sent.push((id, operation));
    }
}
