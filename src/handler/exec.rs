//! The `exec` handler: one run of a command for each job.

use std::borrow::Cow;
use std::io;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tracing::info;

use super::breaker::Breaker;
use super::child::{
    Exit, Group, Line, MAX_LOG_LINE, Output, Pace, Program, Stream, Tail, printable,
};
use super::codes::Codes;
use super::ending::HandlerResult;
use super::protocol;
use super::stop::{self, Stop};
use crate::config::{HandlerConfig, Input, Size};
use crate::job::{Done, JobDocument, Reply};

/// `EX_DATAERR` of sysexits.h.
const BAD_INPUT: u16 = 65;
/// How many lines at the end of a stopped job's stdout are sure to be logged.
const LAST_LINES: usize = 128;

pub(crate) struct Exec {
    program: Program,
    input: Input,
    codes: Codes,
    reply_bound: Size,
    /// Open while the command cannot be started, as when the machine is out of processes.
    pub(super) breaker: Breaker,
}

impl Exec {
    pub(super) fn new(config: &HandlerConfig, reply_bound: Size) -> Result<Self, String> {
        Ok(Self {
            program: Program::find(config)?,
            input: config.input.unwrap_or_default(),
            codes: Codes::new(config, &[BAD_INPUT]),
            reply_bound,
            breaker: Breaker::new(Duration::from_secs(1)),
        })
    }

    pub(super) async fn call(&self, document: JobDocument, stop: Stop) -> HandlerResult {
        if self.breaker.is_paused() {
            return HandlerResult::Unavailable;
        }
        let reply_bound = (self.input == Input::Job).then_some(self.reply_bound.0);
        let (mut group, output) =
            match Group::spawn(self.command(&document), reply_bound.unwrap_or(MAX_LOG_LINE)) {
                Ok(started) => started,
                Err(cause) => return self.not_started(&cause),
            };
        self.breaker.reset();

        let mut transcript = Transcript { reply_bound, ..Transcript::default() };
        match transcript.follow(&mut group, output, &self.stdin(&document), stop.clone()).await {
            Ok(exit) => {
                let reply = transcript.take_reply(stop).await;
                self.judge(exit, reply, &transcript.tail)
            }
            Err(TooLarge) => {
                group.kill().await;
                HandlerResult::Replied(protocol::too_large(self.reply_bound))
            }
        }
    }

    fn command(&self, document: &JobDocument) -> Command {
        let mut command = self.program.command();
        let facts = [
            ("LEASEHOLD_JOB", Some(document.job.to_string())),
            // NUL is the one character that a variable cannot hold.
            ("LEASEHOLD_JOB_ID", Some(document.id.replace('\0', "%00"))),
            ("LEASEHOLD_IDEMPOTENCY_KEY", Some(document.idempotency_key())),
            ("LEASEHOLD_ATTEMPT", Some(document.attempt.to_string())),
            ("LEASEHOLD_FENCE", document.fence.map(|fence| fence.to_string())),
            ("LEASEHOLD_CLAIM", document.claim.clone()),
            ("TRACEPARENT", document.traceparent.clone().filter(|text| !text.contains('\0'))),
        ];
        for (name, value) in facts {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if self.input == Input::Argument {
            command.arg(BASE64_STANDARD.encode(&document.message.body));
        }
        command.stdin(Stdio::piped());
        command
    }

    fn stdin<'a>(&self, document: &'a JobDocument) -> Cow<'a, [u8]> {
        match self.input {
            Input::Body => Cow::Borrowed(&document.message.body),
            Input::Job => {
                let mut line = protocol::encode_document(document, 1);
                line.push(b'\n');
                Cow::Owned(line)
            }
            Input::Argument => Cow::Borrowed(&[]),
        }
    }

    fn not_started(&self, cause: &io::Error) -> HandlerResult {
        let error = self.program.cannot_start(cause);
        if cause.kind() == io::ErrorKind::ArgumentListTooLong {
            let error = format!("{error}; a body of 96KiB or more needs input = \"body\"");
            return HandlerResult::Replied(Reply::Reject { error });
        }
        self.breaker.trip(&error);
        HandlerResult::Unavailable
    }

    fn judge(&self, exit: Exit, reply: Reply, tail: &Tail) -> HandlerResult {
        let error = || tail.after(format_args!("the command {exit}"));
        match exit.code() {
            _ if exit.stopped => HandlerResult::Stopped { hint: tail.clause() },
            Some(0) => HandlerResult::Replied(reply),
            code => {
                let code = code.and_then(|code| code.try_into().ok());
                HandlerResult::Replied(self.codes.reply(code, error(), None))
            }
        }
    }
}

/// What one run printed.
#[derive(Default)]
struct Transcript {
    /// Set where stdout may hold a reply, and so is kept until the command ends.
    reply_bound: Option<usize>,
    stdout: Vec<u8>,
    tail: Tail,
}

struct TooLarge;

impl Transcript {
    /// Feeds the command and reads from it at once, since either pipe can fill, until its group is gone.
    async fn follow(
        &mut self,
        group: &mut Group,
        mut output: Output,
        input: &[u8],
        stop: Stop,
    ) -> Result<Exit, TooLarge> {
        let mut feeding = pin!(feed(group.take_stdin(), input).fuse());
        let mut ending = pin!(group.wait(stop));
        let exit = loop {
            tokio::select! {
                biased;
                exit = &mut ending => break exit,
                () = &mut feeding => {}
                Some(line) = output.next() => self.record(&line, &mut output.pace)?,
            }
        };
        while let Some(line) = output.next_left().await {
            self.record(&line, &mut output.pace)?;
        }
        Ok(exit)
    }

    fn record(&mut self, line: &Line, pace: &mut Pace) -> Result<(), TooLarge> {
        match self.reply_bound.filter(|_| line.stream == Stream::Stdout) {
            Some(bound) if self.stdout.len() + line.bytes.len() > bound => return Err(TooLarge),
            Some(_) => self.stdout.extend(line.bytes.iter().chain(b"\n")),
            None => self.log(line.stream, &line.bytes, pace),
        }
        Ok(())
    }

    fn log(&mut self, stream: Stream, line: &[u8], pace: &mut Pace) {
        pace.count_line();
        let text = printable(line);
        if !text.is_empty() {
            info!(stream = stream.name(), "{text}");
            self.tail.push(&text);
        }
    }

    /// The reply on stdout. What stands around it is logged; once the job is stopped, that is
    /// only the last lines.
    async fn take_reply(&mut self, mut stop: Stop) -> Reply {
        let stdout = std::mem::take(&mut self.stdout);
        if stdout.is_empty() {
            return Reply::Done(Done::new());
        }
        let (reply, place) = protocol::read_output(&stdout);
        let others = [&stdout[..place.start], &stdout[place.end..]];
        let (mut pace, mut lines) = (Pace::default(), lines_of(others));
        while let Some(line) = lines.next() {
            self.log(Stream::Stdout, line, &mut pace);
            tokio::select! {
                biased;
                () = pace.pause_if_due() => {}
                _ = stop::asked(&mut stop) => {
                    let last: Vec<_> = lines.rev().take(LAST_LINES).collect();
                    last.iter().rev().for_each(|line| self.log(Stream::Stdout, line, &mut pace));
                    break;
                }
            }
        }
        reply
    }
}

fn lines_of([before, after]: [&[u8]; 2]) -> impl DoubleEndedIterator<Item = &[u8]> {
    let is_newline = |byte: &u8| *byte == b'\n';
    before.split(is_newline).chain(after.split(is_newline))
}

async fn feed(stdin: Option<ChildStdin>, input: &[u8]) {
    if let Some(mut stdin) = stdin {
        // A command need not read its input.
        let _ = stdin.write_all(input).await;
    }
}
