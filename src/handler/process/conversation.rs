//! One child's life: the jobs that it is sent, its replies, and its end.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::seats::Door;
use super::stdin::Stdin;
use super::{FIRST_SEQ, Shared};
use crate::handler::Ending;
use crate::handler::child::{Exit, Group, Line, Output, Stream, Tail, printable};
use crate::handler::protocol::{self, Heard};
use crate::job::Reply;

/// A child that is no longer needed has this long after its stdin closes, and again after TERM.
const FAREWELL: Duration = Duration::from_millis(500);

/// A reply that is never flushed would otherwise show only at the job's timeout, minutes later.
const FIRST_REPLY: Duration = Duration::from_secs(10);

pub(super) enum Order {
    /// Dropping `caller` tells it that the job did not run to its end, through no fault of its own.
    Run {
        seq: u64,
        id: Arc<str>,
        line: Vec<u8>,
        caller: oneshot::Sender<Ending>,
    },
    Stop {
        seq: u64,
        force_at: Instant,
    },
}

/// Why a child is gone.
pub(super) enum Parting {
    /// It was stopped, or had done `max_jobs`.
    Dismissed,
    Died {
        error: String,
        answered: bool,
        read_a_job: bool,
    },
}

struct Running {
    id: Arc<str>,
    caller: oneshot::Sender<Ending>,
    /// Where its line starts in the child's stdin.
    offset: u64,
    blame: Option<Blame>,
}

/// Why a child is being stopped on a job's account.
enum Blame {
    Stopped { silence: String },
    TooLarge,
}

pub(super) struct Conversation {
    shared: Arc<Shared>,
    seat: usize,
    door: Door,
    orders: mpsc::UnboundedReceiver<Order>,
    stdin: Stdin,
    output: Output,
    /// Resolves once the child's whole group is gone.
    exit: JoinHandle<Exit>,
    stop: watch::Sender<Option<Instant>>,
    running: BTreeMap<u64, Running>,
    answered: u64,
    /// Set while the handler's very first job waits for its reply.
    first_reply_due: Option<Instant>,
    tail: Tail,
    /// What was wrong with the last line that seemed meant as a reply.
    garbled: Option<String>,
}

impl Conversation {
    pub fn start(shared: &Arc<Shared>, seat: usize) -> Result<Self, String> {
        let spawn = || {
            let (stdin, childs_end) = Stdin::new()?;
            let mut command = shared.program.command();
            command.stdin(childs_end);
            Ok((stdin, Group::spawn(command, shared.reply_bound.0)?))
        };
        let (stdin, (mut group, output)) =
            spawn().map_err(|cause| shared.program.cannot_start(&cause))?;
        let (door, orders) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(None);
        Ok(Self {
            shared: Arc::clone(shared),
            seat,
            door,
            orders,
            stdin,
            output,
            exit: tokio::spawn(async move { group.wait(stopped).await }),
            stop,
            running: BTreeMap::new(),
            answered: 0,
            first_reply_due: None,
            tail: Tail::default(),
            garbled: None,
        })
    }

    pub fn open_seat(&self) {
        self.shared.seats.open(self.seat, self.door.clone(), self.shared.max_jobs);
    }

    /// Serves jobs until the child is gone. Its seat is opened after `open_after`, or is open already.
    pub async fn run(mut self, open_after: Option<Duration>) -> Parting {
        let mut opening = pin!(sleep(open_after.unwrap_or_default()).fuse());
        let mut closing = pin!(self.shared.closing.clone().cancelled_owned());
        let exit = loop {
            tokio::select! {
                biased;
                Some(order) = self.orders.recv() => self.take_orders(order).await,
                () = self.stdin.send(), if self.stdin.has_unsent() => {}
                exit = &mut self.exit => break exit.unwrap_or_default(),
                () = &mut opening, if open_after.is_some() => self.open_seat(),
                () = &mut closing => break self.dismiss().await,
                Some(line) = self.output.next() => self.hear(&line),
                () = reached(self.first_reply_due) => self.warn_of_silence(),
            }
            if self.answered == self.shared.max_jobs {
                break self.dismiss().await;
            }
        };
        self.shared.seats.close(self.seat);
        while let Some(line) = self.output.next_left().await {
            self.hear(&line);
        }
        self.part(exit)
    }

    async fn take_orders(&mut self, first: Order) {
        self.obey(first);
        if self.shared.in_flight > 1 {
            // Lets the other calls that are about to be made join this write.
            yield_now().await;
            while let Ok(order) = self.orders.try_recv() {
                self.obey(order);
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Run { .. } if self.is_stopping() => {}
            Order::Run { seq, id, line, caller } => {
                if seq == FIRST_SEQ {
                    self.first_reply_due = Some(Instant::now() + FIRST_REPLY);
                }
                let offset = self.stdin.push(&line);
                self.running.insert(seq, Running { id, caller, offset, blame: None });
            }
            Order::Stop { seq, force_at } => {
                let silence = self.explain_silence();
                if let Some(job) = self.running.get_mut(&seq) {
                    job.blame.get_or_insert(Blame::Stopped { silence });
                    self.stop_child(force_at);
                }
            }
        }
    }

    fn warn_of_silence(&mut self) {
        self.first_reply_due = None;
        let (job, id, hint) = (&self.shared.job, self.sole_id(), self.explain_silence());
        warn!(
            job,
            id, hint, "the first job has had no reply for {FIRST_REPLY:?}; it may just be slow"
        );
    }

    fn explain_silence(&self) -> String {
        match &self.garbled {
            Some(cause) => format!("the child wrote a malformed reply ({cause})"),
            None if self.output.is_mid_line() => {
                "the child began a line on stdout, but a reply must end with a newline".into()
            }
            None if self.answered == 0 => {
                "the child has never replied; if it prints a reply, it must flush stdout".into()
            }
            None => "the child did not reply".into(),
        }
    }

    fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    fn stop_child(&mut self, force_at: Instant) {
        self.shared.seats.close(self.seat);
        // A child that catches TERM to finish its job would otherwise wait for the next one.
        self.stdin.close();
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }

    /// Ends a child that has no job.
    async fn dismiss(&mut self) -> Exit {
        self.shared.seats.close(self.seat);
        self.stdin.close();
        let left_by_itself = timeout(FAREWELL, self.listen_to_the_end()).await;
        self.stop_child(Instant::now() + FAREWELL);
        match left_by_itself {
            Ok(exit) => exit,
            Err(_) => self.listen_to_the_end().await,
        }
    }

    async fn listen_to_the_end(&mut self) -> Exit {
        loop {
            tokio::select! {
                biased;
                exit = &mut self.exit => return exit.unwrap_or_default(),
                Some(line) = self.output.next() => self.hear(&line),
            }
        }
    }

    fn hear(&mut self, line: &Line) {
        if line.stream == Stream::Stderr {
            return self.log(line);
        }
        if line.cut {
            return self.refuse(line);
        }
        match protocol::read_line(&line.bytes) {
            Heard::Reply { seq, reply } if self.running.contains_key(&seq) => {
                self.answer(seq, reply)
            }
            Heard::Reply { seq, .. } => {
                self.complain(line, format!("no running job has the `seq` {seq}"))
            }
            Heard::Garbled(cause) => self.complain(line, cause),
            Heard::Output => self.log(line),
        }
    }

    fn answer(&mut self, seq: u64, reply: Reply) {
        // A stopped job keeps its keys until the group is gone, and TERM may be what failed another.
        let blamed = self.running.get(&seq).is_some_and(|job| job.blame.is_some());
        if blamed || !matches!(reply, Reply::Done(_)) && self.is_stopping() {
            return;
        }
        let Some(job) = self.running.remove(&seq) else { return };
        self.answered += 1;
        self.first_reply_due = None;
        if self.running.is_empty() {
            self.tail.clear();
            self.garbled = None;
        }
        // The room comes first, so that the call which follows this one finds it.
        self.shared.seats.give_room_back(self.seat);
        let _ = job.caller.send(Ending::Replied(reply));
    }

    /// Handles a line on stdout that is past `bounds.reply`.
    fn refuse(&mut self, line: &Line) {
        if let Some(seq) = protocol::seq_of_reply(&line.bytes) {
            self.answer(seq, protocol::too_large(self.shared.reply_bound));
        } else if line.bytes.starts_with(b"{") && !self.running.is_empty() {
            // It may be the reply of any job, and those that it is not may still be running.
            for job in self.running.values_mut() {
                job.blame.get_or_insert(Blame::TooLarge);
            }
            self.stop_child(Instant::now() + FAREWELL);
        } else {
            self.log(line);
        }
    }

    /// The job that output belongs to, where the child has just one.
    fn sole_id(&self) -> Option<&str> {
        self.running.values().next().filter(|_| self.running.len() == 1).map(|job| &*job.id)
    }

    fn log(&mut self, line: &Line) {
        let text = printable(&line.bytes);
        if !text.is_empty() {
            info!(
                job = self.shared.job,
                id = self.sole_id(),
                stream = line.stream.name(),
                "{text}"
            );
            self.tail.push(&text);
        }
    }

    fn complain(&mut self, line: &Line, cause: String) {
        self.log(line);
        let error = printable(cause.as_bytes());
        warn!(
            job = self.shared.job,
            id = self.sole_id(),
            error,
            "a line looks like a reply, but is malformed"
        );
        self.garbled = Some(error);
    }

    /// Tells the jobs that are left what became of them.
    fn part(self, exit: Exit) -> Parting {
        let dismissed = self.is_stopping();
        let bytes_read = self.stdin.into_bytes_read();
        let suspects = self.running.values().filter(|job| job.offset < bytes_read).count();
        let bound = self.shared.reply_bound;
        for job in self.running.into_values() {
            let was_read = job.offset < bytes_read;
            let ending = match job.blame {
                Some(Blame::Stopped { silence }) => {
                    let silence = if was_read {
                        &silence
                    } else {
                        "the child never read the job from its stdin"
                    };
                    Ending::Stopped { hint: Some(self.tail.after(silence)) }
                }
                Some(Blame::TooLarge) if was_read && suspects == 1 => {
                    Ending::Replied(protocol::too_large(bound))
                }
                Some(Blame::TooLarge) if was_read => Ending::failed(format!(
                    "the reply to one of the child's jobs is larger than bounds.reply ({bound})"
                )),
                None if was_read && !dismissed => {
                    let garbled = self
                        .garbled
                        .as_ref()
                        .map(|cause| format!("after a malformed reply ({cause})"));
                    let when = garbled.as_deref().unwrap_or("before it replied");
                    Ending::failed(self.tail.after(format_args!("the child {exit} {when}")))
                }
                _ => Ending::Unavailable,
            };
            let _ = job.caller.send(ending);
        }
        if dismissed {
            return Parting::Dismissed;
        }
        let error = self.tail.after(format_args!("it {exit}"));
        Parting::Died { error, answered: self.answered > 0, read_a_job: bytes_read > 0 }
    }
}

async fn reached(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
