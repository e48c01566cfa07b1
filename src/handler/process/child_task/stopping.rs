//! Stops one of a child's calls, and keeps the deadlines of all.
//!
//! A child that has not asked for stop notices is ended as a whole. One that has is sent a notice, and what follows depends
//! on its answer:
//!
//! | Within the grace period the child | Then |
//! |---|---|
//! | replies for the job | The call has ended, and the child goes on. |
//! | says only that it is `stopping` the job | The call is *stuck*. The child is replaced, but first finishes its other jobs. The stuck job keeps its keys until then. |
//! | says nothing | The child is killed, as its other jobs are most likely not running either. |
//!
//! No call can be stuck once its lease is lost or the drain is over, as its keys cannot be held any longer.

use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::pending_call::{OwnTimeout, SentStopNotice, StopCause};
use super::{ChildTask, TIME_TO_EXIT};
use crate::handler::protocol::JobNotice;
use crate::handler::stop::STOP_GRACE;
use crate::job::{MAX_DELAY, StopReason, TimeoutStart};

/// A child that has passed a timeout of its own is killed this long after TERM. It could have left itself more time.
const OWN_TIMEOUT_GRACE: Duration = Duration::from_millis(250);
/// A monitor that takes longer over one ending is replaced. A framework's two minutes of trying to send a message fit in.
const ENDING_TIMEOUT: Duration = Duration::from_secs(300);
/// A full pipe has fewer replies and updates than this, so all that were written before a deadline are read.
const MAX_LINES_PAST_DEADLINE: usize = 4096;

impl ChildTask {
    /// Stops the call `seq`, whose code must have ended by `force_at` unless the call becomes stuck.
    pub(super) fn stop_call(
        &mut self,
        seq: u64,
        cause: StopCause,
        reason: StopReason,
        force_at: Instant,
    ) {
        let takes_notice = self.wanted_notices.stop && !self.is_stopping();
        let Some(call) = self.running.get_mut(&seq) else { return };
        call.stop_cause.get_or_insert(cause);
        let reason = call.status().set_stop_reason(reason);
        if !takes_notice || call.subject.is_ending() {
            return self.stop_child(force_at);
        }
        if call.stop_notice.is_none_or(|sent| sent.reason != reason) {
            self.stdin.push(&JobNotice::Stop { seq, stop: reason }.encode());
        }
        let sent = call.stop_notice.get_or_insert(SentStopNotice::new(reason, force_at));
        // A stuck call's `force_at` has long passed, but at the end of a drain the child's other jobs need their time too.
        let is_new_drain =
            sent.has_missed_deadline && reason == StopReason::Drain && sent.reason != reason;
        let answer_by =
            if is_new_drain { Instant::now() + STOP_GRACE } else { sent.answer_by.min(force_at) };
        (sent.reason, sent.answer_by) = (reason, answer_by);
        self.wake_at(answer_by);
    }

    pub(super) fn set_timeout(&mut self, seq: u64, seconds: f64, is_final: bool) {
        let call = self.running.get_mut(&seq);
        let Some(call) = call.filter(|call| !call.subject.is_ending()) else { return };
        // JSON has no NaN, so the number is now one that a duration can hold.
        let length = Duration::from_secs_f64(seconds.clamp(0.0, MAX_DELAY.as_secs_f64()));
        let ends = Instant::now() + length;
        call.own_timeout = Some(OwnTimeout { length, ends, is_final });
        call.status().set_timeout_start(TimeoutStart::Replaced);
        self.wake_at(ends);
    }

    /// A monitor may take the endings one by one, so only the oldest has a timeout, and is blamed if the monitor dies.
    pub(super) fn time_oldest_ending(&mut self) {
        let mut endings = self.running.values_mut().filter(|call| call.subject.is_ending());
        if let Some(oldest) = endings.next().filter(|call| call.own_timeout.is_none()) {
            let ends = Instant::now() + ENDING_TIMEOUT;
            oldest.own_timeout = Some(OwnTimeout { length: ENDING_TIMEOUT, ends, is_final: false });
            self.wake_at(ends);
        }
    }

    fn wake_at(&mut self, deadline: Instant) {
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |next| next.min(deadline)));
    }

    /// Keeps a child that writes without pause from putting off its deadlines.
    pub(super) fn count_line_towards_deadlines(&mut self) {
        self.lines_past_deadline +=
            usize::from(self.next_deadline.is_some_and(|it| it <= Instant::now()));
        if self.lines_past_deadline > MAX_LINES_PAST_DEADLINE {
            self.enforce_deadlines();
        }
    }

    pub(super) fn enforce_deadlines(&mut self) {
        self.lines_past_deadline = 0;
        let now = Instant::now();
        let due =
            self.running.iter().filter(|(_, call)| call.deadline().is_some_and(|it| it <= now));
        for seq in due.map(|(&seq, _)| seq).collect::<Vec<_>>() {
            self.enforce_deadline(seq, now);
        }
        // Nothing is left to enforce in a child that is being ended.
        let deadlines = self.running.values().filter_map(|call| call.deadline());
        self.next_deadline = deadlines.min().filter(|_| !self.is_stopping());
    }

    fn enforce_deadline(&mut self, seq: u64, now: Instant) {
        let Some(call) = self.running.get_mut(&seq) else { return };
        match (&mut call.stop_notice, call.own_timeout) {
            (Some(sent), _) if sent.is_acknowledged && !sent.reason.must_end_now() => {
                (sent.has_missed_deadline, self.has_stuck_call) = (true, true);
                let document = call.subject.document();
                warn!(
                    job = &*document.job,
                    id = &*document.id,
                    "the job has not stopped, so its child is replaced once its other jobs have ended"
                );
                self.stop_taking_calls();
            }
            (Some(_), _) => self.stop_child(now),
            (None, Some(timeout)) => {
                let grace = if self.wanted_notices.stop { STOP_GRACE } else { OWN_TIMEOUT_GRACE };
                self.stop_call(seq, StopCause::TimedOut(timeout), StopReason::Timeout, now + grace);
            }
            (None, None) => {}
        }
    }

    /// Ends a child whose only calls are stuck ones.
    pub(super) fn stop_if_all_are_stuck(&mut self) {
        let are_all_stuck = || self.running.values().all(|call| call.is_stuck());
        if self.has_stuck_call && !self.is_stopping() && !self.running.is_empty() && are_all_stuck()
        {
            self.stop_child(Instant::now() + TIME_TO_EXIT);
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    /// Sends TERM to the child's process group, and has it killed at `force_at`.
    pub(super) fn stop_child(&mut self, force_at: Instant) {
        self.stop_taking_calls();
        // A child that catches TERM to finish its job would otherwise wait for the next one.
        self.stdin.close();
        // A job whose keys cannot be held must still be gone by the time that its notice has set.
        let notices = self.running.values().filter_map(|call| call.stop_notice);
        let deadlines =
            notices.filter(|sent| sent.reason.must_end_now()).map(|sent| sent.answer_by);
        let force_at = deadlines.fold(force_at, Instant::min);
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }
}
