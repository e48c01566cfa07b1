//! The `exec` handler: one run of a command for each job.

use std::borrow::Cow;
use std::io;
use std::pin::pin;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};
use tracing::info;

use super::breaker::Breaker;
use super::child::{
    ChildOutput, LogThrottle, MAX_LOG_LINE, OutputLine, OutputTail, ProcessExit, ProcessGroup,
    Program, Stream, printable,
};
use super::codes::FailureCodes;
use super::protocol::{self, FIRST_SEQ, FoundReply};
use super::result::HandlerResult;
use super::stop::{self, StopSignal};
use crate::config::{HandlerConfig, HandlerInput, Size};
use crate::job::{Done, JobDocument, Reply};

/// The exit code that rejects a job by default: `EX_DATAERR` of sysexits.h.
const BAD_INPUT: u16 = 65;
/// How many lines at the end of a stopped job's stdout are sure to be logged.
const LINES_LOGGED_AFTER_STOP: usize = 128;

pub(crate) struct ExecHandler {
    program: Program,
    input: HandlerInput,
    codes: FailureCodes,
    reply_bound: Size,
    /// This breaker pauses calls while the command cannot be started, as when the machine is out of
    /// processes.
    pub(super) breaker: Breaker,
}

impl ExecHandler {
    pub(super) fn new(config: &HandlerConfig, reply_bound: Size) -> Result<Self, String> {
        Ok(Self {
            program: Program::find(config)?,
            input: config.input.unwrap_or_default(),
            codes: FailureCodes::new(config, &[BAD_INPUT]),
            reply_bound,
            breaker: Breaker::default(),
        })
    }

    pub(super) async fn call(&self, document: JobDocument, stop: StopSignal) -> HandlerResult {
        if self.breaker.is_paused() {
            return HandlerResult::Unavailable;
        }
        // Only a command that is given the job document may reply on stdout.
        let reply_bound = (self.input == HandlerInput::Job).then_some(self.reply_bound.0);
        let longest_line = reply_bound.unwrap_or(MAX_LOG_LINE);
        let (mut group, output) = match ProcessGroup::spawn(self.command(&document), longest_line) {
            Ok(started) => started,
            Err(cause) => return self.not_started(&cause),
        };
        self.breaker.reset();

        let mut captured = CapturedOutput { reply_bound, ..CapturedOutput::default() };
        let input = self.stdin(&document);
        match captured.run_until_exit(&mut group, output, &input, stop.clone()).await {
            Ok(exit) => {
                let FoundReply { reply, update, .. } = captured.take_reply(stop).await;
                // A command that catches TERM can still say how far it has come.
                document.status.update(update);
                self.result_of_exit(exit, reply, &captured.tail)
            }
            Err(TooLarge) => {
                group.kill().await;
                HandlerResult::Replied(protocol::too_large(self.reply_bound))
            }
        }
    }

    fn command(&self, document: &JobDocument) -> Command {
        let mut command = self.program.command();
        let variables = [
            ("LEASEHOLD_JOB", Some(document.job.to_string())),
            // NUL is the one character that a variable cannot hold.
            ("LEASEHOLD_JOB_ID", Some(document.id.replace('\0', "%00"))),
            ("LEASEHOLD_IDEMPOTENCY_KEY", Some(document.idempotency_key())),
            ("LEASEHOLD_ATTEMPT", Some(document.attempt.to_string())),
            ("LEASEHOLD_FENCE", document.fence.map(|fence| fence.to_string())),
            ("LEASEHOLD_CLAIM", document.claim.clone()),
            ("TRACEPARENT", document.traceparent.clone().filter(|text| !text.contains('\0'))),
        ];
        for (name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if self.input == HandlerInput::Argument {
            command.arg(BASE64_STANDARD.encode(&document.message.body));
        }
        command.stdin(Stdio::piped());
        command
    }

    fn stdin<'a>(&self, document: &'a JobDocument) -> Cow<'a, [u8]> {
        match self.input {
            HandlerInput::Body => Cow::Borrowed(&document.message.body),
            HandlerInput::Job => {
                let mut line = protocol::encode_document(document, FIRST_SEQ);
                line.push(b'\n');
                Cow::Owned(line)
            }
            HandlerInput::Argument => Cow::Borrowed(&[]),
        }
    }

    fn not_started(&self, cause: &io::Error) -> HandlerResult {
        let error = self.program.cannot_start(cause);
        if cause.kind() == io::ErrorKind::ArgumentListTooLong {
            let error = format!("{error}; a body of 96KiB or more needs input = \"body\"");
            return HandlerResult::Replied(Reply::reject(error));
        }
        self.breaker.trip(&error);
        HandlerResult::Unavailable
    }

    fn result_of_exit(&self, exit: ProcessExit, reply: Reply, tail: &OutputTail) -> HandlerResult {
        match exit.code() {
            // The daemon has stopped the command, so its exit code says nothing of the job.
            _ if exit.stopped => HandlerResult::Stopped { hint: tail.clause() },
            Some(0) => HandlerResult::Replied(reply),
            code => {
                let code = code.and_then(|code| code.try_into().ok());
                let error = tail.appended_to(format_args!("the command {exit}"));
                let retry_after = None;
                HandlerResult::Replied(self.codes.reply_for(code, error, retry_after))
            }
        }
    }
}

/// What is kept of the output of one run of the command.
#[derive(Default)]
struct CapturedOutput {
    /// The most bytes that stdout may have. This is set only if stdout may hold a reply, and stdout
    /// is then kept until the command ends.
    reply_bound: Option<usize>,
    stdout: Vec<u8>,
    tail: OutputTail,
}

/// The command's stdout has grown past `bounds.reply`.
struct TooLarge;

impl CapturedOutput {
    /// Writes the command's stdin and reads its output until its whole process group has exited.
    /// Both happen at once, since either pipe can fill.
    async fn run_until_exit(
        &mut self,
        group: &mut ProcessGroup,
        mut output: ChildOutput,
        input: &[u8],
        stop: StopSignal,
    ) -> Result<ProcessExit, TooLarge> {
        let mut writing = pin!(write_stdin(group.take_stdin(), input).fuse());
        let mut exiting = pin!(group.wait(stop));
        let exit = loop {
            tokio::select! {
                biased;
                exit = &mut exiting => break exit,
                () = &mut writing => {}
                Some(line) = output.next() => self.record(&line, &mut output.throttle)?,
            }
        };
        while let Some(line) = output.next_after_exit().await {
            self.record(&line, &mut output.throttle)?;
        }
        Ok(exit)
    }

    fn record(&mut self, line: &OutputLine, throttle: &mut LogThrottle) -> Result<(), TooLarge> {
        match self.reply_bound.filter(|_| line.stream == Stream::Stdout) {
            Some(bound) if self.stdout.len() + line.bytes.len() > bound => return Err(TooLarge),
            Some(_) => self.stdout.extend(line.bytes.iter().chain(b"\n")),
            None => self.log(line.stream, &line.bytes, throttle),
        }
        Ok(())
    }

    fn log(&mut self, stream: Stream, line: &[u8], throttle: &mut LogThrottle) {
        throttle.count_line();
        let text = printable(line);
        if !text.is_empty() {
            info!(stream = stream.name(), "{text}");
            self.tail.push(&text);
        }
    }

    /// Returns the reply on stdout, and logs the lines around it. Once the job is stopped, only the
    /// last of those lines are logged.
    async fn take_reply(&mut self, mut stop: StopSignal) -> FoundReply {
        let stdout = std::mem::take(&mut self.stdout);
        if stdout.is_empty() {
            return Reply::Done(Done::new()).into();
        }
        let found = protocol::find_reply_in_output(&stdout);
        let is_newline = |byte: &u8| *byte == b'\n';
        let (before, after) = (&stdout[..found.range.start], &stdout[found.range.end..]);
        let mut lines = before.split(is_newline).chain(after.split(is_newline));
        let mut throttle = LogThrottle::default();
        while let Some(line) = lines.next() {
            self.log(Stream::Stdout, line, &mut throttle);
            tokio::select! {
                biased;
                () = throttle.pause_if_due() => {}
                _ = stop::requested(&mut stop) => {
                    let last: Vec<_> = lines.rev().take(LINES_LOGGED_AFTER_STOP).collect();
                    for line in last.into_iter().rev() {
                        self.log(Stream::Stdout, line, &mut throttle);
                    }
                    break;
                }
            }
        }
        found
    }
}

async fn write_stdin(stdin: Option<ChildStdin>, input: &[u8]) {
    if let Some(mut stdin) = stdin {
        // A command need not read its input.
        let _ = stdin.write_all(input).await;
    }
}
