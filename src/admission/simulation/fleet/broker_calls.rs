//! What the simulated replicas ask of the broker, and what comes back from it.

use std::time::Duration;

use super::{Event, Fleet};
use crate::admission::simulation::broker::Origin;
use crate::admission::{Action, JobId, Needs, Source, Time};
use crate::job::BacklogId;

/// How long the broker takes to confirm a copy, and how many more it can take in that time.
const TO_CONFIRM: Duration = Duration::from_millis(5);
const TO_STORE_A_COPY: Duration = Duration::from_micros(100);
const HELD_UP_AFTER: Duration = Duration::from_secs(1);
const TO_OPEN_A_QUEUE: Duration = Duration::from_millis(40);

pub(super) enum BrokerEvent {
    /// A copy, or a delivery that was handed back, has reached the back of this queue.
    Queued(usize, Option<usize>),
    /// An ack has reached the broker.
    Credit(usize, Origin),
    Delivered {
        replica: usize,
        work: usize,
        origin: Origin,
    },
    HandedBack(usize, Source),
    Opened {
        replica: usize,
        number: usize,
    },
    Counted {
        replica: usize,
        number: usize,
        ready: usize,
    },
    Settled {
        replica: usize,
        job: JobId,
    },
    HeldUp {
        replica: usize,
        job: JobId,
    },
}

impl Fleet {
    fn at_broker(&mut self, delay: Duration, event: BrokerEvent) {
        self.after(delay, Event::Broker(event));
    }

    /// Has the broker take no copies for this long.
    pub fn raise_alarm(&mut self, time: Duration) {
        self.alarm_until = self.now + time;
        self.held_up_queues.clear();
    }

    pub(super) fn deliver_what_has_room(&mut self) {
        while let Some((replica, work, origin)) = self.broker.deliver(self.serial as usize) {
            self.bytes[replica] += self.work[work].bytes;
            self.most_bytes = self.most_bytes.max(self.bytes[replica]);
            self.at_broker(self.setup.to_broker, BrokerEvent::Delivered { replica, work, origin });
        }
    }

    /// Carries out an action that concerns the broker, and returns any other.
    pub(super) fn call_broker(&mut self, replica: usize, action: Action) -> Option<Action> {
        match action {
            Action::Settle { job } => {
                let work = self.work_of(replica, job);
                assert!(self.history[work].settled.replace(self.now).is_none(), "settled twice");
                self.unsettled -= 1;
                self.at_broker(Duration::ZERO, BrokerEvent::Settled { replica, job });
            }
            Action::Defer { job, waiting_since } => {
                self.copy(replica, job, None, None, waiting_since)
            }
            Action::SetAside { job, to, backlog, waiting_since } => {
                self.copy(replica, job, to, Some(backlog), waiting_since)
            }
            Action::HandBack { job } => {
                let (work, origin) = self.replicas[replica].held[&job];
                self.at_broker(self.setup.to_broker, BrokerEvent::Queued(work, origin.overflow));
                self.at_broker(Duration::ZERO, BrokerEvent::Settled { replica, job });
            }
            Action::Resize { source, window } => {
                self.broker.resize(replica, source.overflow, window);
                if window == 0 {
                    self.at_broker(
                        2 * self.setup.to_broker,
                        BrokerEvent::HandedBack(replica, source),
                    );
                }
            }
            Action::OpenOverflowQueues { count, .. } => self.open_overflow_queues(replica, count),
            Action::Count { overflow: number, .. } => {
                let ready = self.broker.jobs(Some(number)).len();
                self.at_broker(
                    2 * self.setup.to_broker,
                    BrokerEvent::Counted { replica, number, ready },
                );
            }
            other => return Some(other),
        }
        None
    }

    /// Has a replica open overflow queues one after another, until it has this many.
    pub(super) fn open_overflow_queues(&mut self, replica: usize, count: usize) {
        for number in self.replicas[replica].overflow_queues..count {
            let own = &mut self.replicas[replica];
            own.opens_until = own.opens_until.max(self.now) + TO_OPEN_A_QUEUE;
            own.overflow_queues += 1;
            let delay = own.opens_until - self.now;
            self.at_broker(delay, BrokerEvent::Opened { replica, number });
        }
    }

    fn copy(
        &mut self,
        replica: usize,
        job: JobId,
        to: Option<usize>,
        backlog: Option<BacklogId>,
        waiting_since: Time,
    ) {
        let work = self.work_of(replica, job);
        let history = &mut self.history[work];
        history.deferrals += 1;
        history.waiting_since = Some(waiting_since);
        history.set_aside = backlog.map(|backlog| (backlog, self.now));
        // Copies to one overflow queue are published in turn, so a replica reports only the first as held up.
        let is_first = to.is_none_or(|number| self.held_up_queues.insert((replica, number)));
        if self.alarm_until > self.now + HELD_UP_AFTER && is_first {
            self.at_broker(HELD_UP_AFTER, BrokerEvent::HeldUp { replica, job });
        }
        let begins_at = self.stores_copies_until.max(self.now).max(self.alarm_until);
        self.stores_copies_until = begins_at + TO_STORE_A_COPY;
        let delay = self.stores_copies_until - self.now + TO_CONFIRM;
        self.at_broker(delay, BrokerEvent::Queued(work, to));
        self.at_broker(delay, BrokerEvent::Settled { replica, job });
    }

    /// Returns the replica that has been told something.
    pub(super) fn on_broker_event(&mut self, event: BrokerEvent) -> Option<usize> {
        match event {
            BrokerEvent::Queued(work, overflow) => self.broker.jobs(overflow).push_back(work),
            BrokerEvent::Credit(replica, origin) => self.broker.ack(replica, origin),
            BrokerEvent::Delivered { replica, work, origin } => {
                self.deliver(replica, work, origin);
                return Some(replica);
            }
            BrokerEvent::HandedBack(replica, source) => {
                self.admission(replica).handed_back(source);
                return Some(replica);
            }
            BrokerEvent::Opened { replica, number } => {
                self.admission(replica).overflow_queue_opened(0, number);
                return Some(replica);
            }
            BrokerEvent::Counted { replica, number, ready } => {
                self.admission(replica).overflow_queue_counted(0, number, Some(ready as u32));
                return Some(replica);
            }
            BrokerEvent::HeldUp { replica, job } => {
                self.admission(replica).held_up(job);
                return Some(replica);
            }
            BrokerEvent::Settled { replica, job } => {
                let (work, origin) = self.replicas[replica].held.remove(&job).unwrap();
                self.bytes[replica] -= self.work[work].bytes;
                self.at_broker(self.setup.to_broker, BrokerEvent::Credit(replica, origin));
                self.admission(replica).settled(job);
                return Some(replica);
            }
        }
        None
    }

    fn deliver(&mut self, replica: usize, index: usize, origin: Origin) {
        let (work, history) = (self.work[index].clone(), self.history[index].clone());
        let source = Source { queue: 0, overflow: origin.overflow };
        if !self.admission(replica).has_room_for(source, work.bytes) {
            self.bytes[replica] -= work.bytes;
            return self
                .at_broker(self.setup.to_broker, BrokerEvent::Queued(index, origin.overflow));
        }
        self.serial += 1;
        let job = self.serial;
        self.replicas[replica].held.insert(job, (index, origin));
        let batch = self.setup.batch.filter(|_| work.job_type == 0).map_or(0, |batch| batch.size);
        let limit = work.locks.last().map(|(name, _)| name.as_str()).unwrap_or_default();
        let needs = Needs {
            job_type: work.job_type,
            has_limit: limit.starts_with("rate") || limit.starts_with("limit"),
            limit_running: limit.starts_with("limit").then_some(self.redis.running as u32),
            locks: work.locks,
            needs_redis: true,
            grouped: work.grouped && batch == 0,
            max_batch_size: batch,
            tenant: self.setup.queue.is_fair.then(|| work.tenant.to_string().into()),
            priority: work.priority,
            waiting_since: history.waiting_since,
            deferrals: history.deferrals,
            set_aside_at: history.set_aside.map(|(_, at)| at),
            max_wait: self.setup.max_wait,
            max_hold: Duration::from_secs(900),
            ..Needs::default()
        };
        let backlog = history.set_aside.map(|(backlog, _)| backlog);
        self.admission(replica).delivered(job, source, work.bytes, backlog);
        self.admission(replica).admit(job, needs);
    }
}
