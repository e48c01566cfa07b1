//! A caller's requests to the lock table: asking, waiting, renewing, committing and releasing.
//!
//! Whatever is ready goes to Redis as one call, and the next starts when that returns. So an idle
//! caller pays no delay, and under load a job costs a fraction of a round trip. A call that fails may
//! have run: a commit or a release is then repeated, and an ask is released and never repeated.

mod answers;
mod receipts;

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

use super::batch::{Batch, Holder};
use super::claim::{Commit, LockRequest};
use super::durability::Position;
use super::entry::{Entry, Phase};
use super::error::StoreError;
use super::handle::Store;
use super::health::Health;
use super::news::LockEvent;
use super::receipt::Update;
use super::session::{Called, Session};
use super::wire::{Answer, milliseconds};
use crate::config::WaitForReplicas;

/// Chosen by the caller, and never used twice.
pub(crate) type RequestId = u64;

/// Renewals go before all else, but only so many in one call.
const MAX_RENEWALS: usize = 128;
const IDLE: Duration = Duration::from_secs(3600);

enum Operation {
    /// `keys` counts those whose state comes with the grant.
    Ask {
        keeps: Vec<usize>,
        keys: usize,
    },
    Renew,
    Extend(Vec<Arc<LockRequest>>),
    Commit(Commit),
    Release {
        locks: usize,
    },
}

/// It does nothing unless `next` is being polled.
pub(crate) struct LockClient {
    store: Store,
    /// What its owners begin with.
    name: String,
    state_bound: usize,
    entries: FxHashMap<RequestId, Entry>,
    unsent: VecDeque<(RequestId, Operation)>,
    renewals: VecDeque<RequestId>,
    unfinished_lines: Vec<String>,
    /// It sends the session's updates of receipts, which only one caller may do.
    sends_receipts: bool,
    /// When those that are unsent are worth a call.
    receipts_due: Option<Instant>,
    sent_receipts: Vec<Update>,
    /// All that its news so far rests on was written by this position.
    position: Position,
    call: Option<BoxFuture<'static, Result<Called, StoreError>>>,
    /// The operations of that call, and when it was sent.
    sent: Vec<(RequestId, Operation)>,
    sent_at: Instant,
    notices: mpsc::UnboundedReceiver<Answer>,
    /// Notices that overtook the answer to their request's own operation.
    early_notices: Vec<Answer>,
    health: watch::Receiver<Health>,
    /// Set for no later than any entry is due.
    timer: Pin<Box<Sleep>>,
    news: Vec<(RequestId, LockEvent)>,
}

impl Store {
    /// `state_bound` is the most state that one request may be granted.
    pub fn requests(&self, state_bound: usize) -> LockClient {
        let session = &self.0.session;
        let name =
            format!("{}.{:x}", session.id, session.listener_serial.fetch_add(1, Ordering::Relaxed));
        let (listener, notices) = mpsc::unbounded_channel();
        session.listeners.lock().insert(name.clone(), listener);
        LockClient {
            store: self.clone(),
            name,
            state_bound,
            entries: FxHashMap::default(),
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
            timer: Box::pin(sleep(IDLE)),
            news: Vec::new(),
        }
    }

    /// The same for the worker's jobs. These requests also send the updates of their receipts.
    pub fn requests_of_jobs(&self, state_bound: usize) -> LockClient {
        let mut requests = self.requests(state_bound);
        requests.sends_receipts = true;
        requests
    }
}

impl Drop for LockClient {
    fn drop(&mut self) {
        self.session().listeners.lock().remove(&self.name);
    }
}

impl LockClient {
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The position that Redis's replicas must confirm before anything may rest on the news so far.
    pub fn position(&self) -> Position {
        self.position
    }

    /// `keeps` are the indexes of the write locks that the caller has just had, and keeps whoever waits.
    pub fn ask(&mut self, id: RequestId, claim: Arc<LockRequest>, keeps: Vec<usize>) {
        // A replica's leases can be tuned while it runs, and a client chooses its own.
        self.session().longest_lease.fetch_max(milliseconds(claim.lease), Ordering::Relaxed);
        let keys = if claim.with_state { claim.keys.len() } else { 0 };
        self.entries.insert(id, Entry::new(self.owner(id), claim, self.sent_at));
        self.unsent.push_back((id, Operation::Ask { keeps, keys }));
    }

    /// Adds the locks of jobs that are to run under a granted request.
    pub fn extend(&mut self, id: RequestId, followers: Vec<Arc<LockRequest>>) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.is_group = true;
            entry.locks += followers.iter().map(|claim| claim.lock_count()).sum::<usize>();
        }
        self.unsent.push_back((id, Operation::Extend(followers)));
    }

    /// Its news comes however long Redis takes to say what became of it.
    pub fn commit(&mut self, id: RequestId, commit: Commit) {
        self.unsent.push_back((id, Operation::Commit(commit)));
    }

    /// Ends a request, whether it waits or holds. There is no more news of it.
    pub fn release(&mut self, id: RequestId) {
        let entry = self.entries.remove(&id);
        if let Some(entry) = entry.filter(|it| it.is_in_call || it.phase != Phase::Asking) {
            self.unsent.push_back((id, Operation::Release { locks: entry.locks }));
        }
    }

    /// Leaves the lease to lapse, for a holder that may still be at work.
    pub fn abandon(&mut self, id: RequestId) {
        self.entries.remove(&id);
    }

    /// Waits for news. Cancel safe.
    pub async fn next(&mut self) -> Vec<(RequestId, LockEvent)> {
        loop {
            let news = self.take_events(Instant::now());
            if !news.is_empty() {
                return news;
            }
            self.work().await;
        }
    }

    /// The news that there is now. A process that was frozen learns here that its leases are over.
    pub fn take_events(&mut self, now: Instant) -> Vec<(RequestId, LockEvent)> {
        if self.timer.deadline() <= now {
            self.review(now);
        }
        std::mem::take(&mut self.news)
    }

    /// Sends what is ready, if no call is under way. Redis then works while the caller does.
    pub async fn send_now(&mut self) {
        if self.call.is_none() && self.has_work() {
            self.work().now_or_never();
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
            self.work().await;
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
    async fn work(&mut self) {
        if self.call.is_none() {
            self.start_call();
        }
        if !self.news.is_empty() {
            return;
        }
        let is_idle = self.call.is_none();
        let lingering = self.receipts_due.filter(|_| is_idle && self.store.connection().is_ok());
        let has_work = self.has_work();
        let receipts = &self.store.0.session.receipts;
        tokio::select! {
            biased;
            Some(called) = OptionFuture::from(self.call.as_mut()) => self.end_call(called),
            Some(notice) = self.notices.recv() => self.hear_notice(notice, false),
            _ = self.health.changed(), if is_idle && has_work => {}
            () = receipts.changed.notified(), if self.sends_receipts => self.plan_receipts(),
            Some(()) = OptionFuture::from(lingering.map(sleep_until)) => {}
            () = &mut self.timer => {}
        }
    }

    fn has_work(&self) -> bool {
        !(self.unsent.is_empty() && self.renewals.is_empty() && self.unfinished_lines.is_empty())
            || self.receipts_due.is_some_and(|due| due <= Instant::now())
    }

    /// With a number of replicas, nothing counts until they have it. With "auto", a grant or a commit
    /// lets jobs go on at once, and only a lease must not be counted from an unconfirmed renewal.
    fn awaits_replicas(&self) -> bool {
        let renews_lease = |(id, operation): &(RequestId, Operation)| {
            matches!(operation, Operation::Renew)
                && self.entries.get(id).is_some_and(|entry| entry.phase == Phase::Holding)
        };
        self.waits_for_grants() || self.sent.iter().any(renews_lease)
    }

    /// A caller that is not a job has no ack that could wait in their place. And a primary whose
    /// replicas are silent may have been replaced, so its grants are of no use.
    fn waits_for_grants(&self) -> bool {
        match self.session().config.wait_for_replicas {
            WaitForReplicas::Auto => !self.sends_receipts || self.health.borrow().has_shortfall(),
            WaitForReplicas::Count(count) => count > 0,
        }
    }

    /// Finds the leases that are ending, and those to renew.
    fn review(&mut self, now: Instant) {
        let mut next = now + IDLE;
        for (&id, entry) in &mut self.entries {
            if entry.stop_at().is_some_and(|time| time <= now) {
                (entry.phase, entry.renew_at) = (Phase::Expiring, None);
                self.news.push((id, LockEvent::Expiring(entry.gone_by())));
            }
            if entry.renew_at.take_if(|time| *time <= now).is_some() {
                self.renewals.push_back(id);
            }
            next = next.min(entry.due_at().unwrap_or(next));
        }
        self.timer.as_mut().reset(next);
    }

    fn start_call(&mut self) {
        if !self.has_work() {
            return;
        }
        let connected = self.health.borrow_and_update().connection().map(drop);
        if let Err(error) = connected {
            let unsent = std::mem::take(&mut self.unsent);
            return unsent.into_iter().for_each(|(id, operation)| self.fail(id, operation, &error));
        }
        let session = self.session().clone();
        let mut batch = Batch::new(&session.prefix);
        self.add_receipts(&mut batch);
        while self.sent.len() < MAX_RENEWALS
            && !batch.is_full()
            && let Some(id) = self.renewals.pop_front()
        {
            self.add(&mut batch, id, Operation::Renew);
        }
        let renewals = self.sent.len();
        while let Some((id, operation)) = self.unsent.pop_front() {
            // Every call takes one of them, so that renewals cannot keep a commit back for good.
            let is_full = batch.is_full() && self.sent.len() > renewals;
            if is_full || self.entries.get(&id).is_some_and(|entry| entry.is_in_call) {
                self.unsent.push_front((id, operation));
                break;
            }
            self.add(&mut batch, id, operation);
        }
        let (batch, bound) =
            (batch.finish(&std::mem::take(&mut self.unfinished_lines)), self.state_bound);
        self.sent_at = Instant::now();
        let awaits_replicas = self.awaits_replicas();
        self.call = Some(async move { session.call(batch, bound, awaits_replicas).await }.boxed());
    }

    fn add(&mut self, batch: &mut Batch, id: RequestId, operation: Operation) {
        match (&operation, self.entries.get_mut(&id)) {
            (Operation::Release { locks }, _) => {
                batch.count_locks(*locks);
                batch.release(&self.owner(id));
            }
            (_, None) => return,
            (operation, Some(entry)) => {
                entry.is_in_call = true;
                batch.count_locks(entry.locks);
                let Entry { owner, claim, token, versions, is_group, .. } = &*entry;
                match operation {
                    Operation::Ask { keeps, .. } => batch.ask(owner, claim, keeps),
                    Operation::Extend(followers) => batch.extend(owner, claim, followers),
                    Operation::Commit(commit) => {
                        batch.commit(
                            &Holder { owner, claim, token: *token, versions, is_group: *is_group },
                            commit,
                        );
                    }
                    _ => {
                        let partial =
                            Some((*token, entry.partial_state.len())).filter(|it| it.1 > 0);
                        batch.renew(owner, entry.phase == Phase::Waiting, partial);
                    }
                }
            }
        }
        self.sent.push((id, operation));
    }
}
