"""The child's end of the `process` protocol: a job on each line in, a reply on each line out."""

import io
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import cast

from leasehold._batch import read_call
from leasehold._input import Input
from leasehold._job import Job, attach, claim_of, running, seq_of, stop_of
from leasehold._outcomes import failure
from leasehold._outputs import Reply
from leasehold._stops import Stopped, StopReason, Stops

# This returns None if it has passed the job on to something else that will reply.
Handle = Callable[[Job], Reply | None]
# This takes the name of a line that is no job, and its value as JSON text. A notice for one job
# comes as "drain" or "stop", with no value.
TakeNotice = Callable[[str, str], None]

_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
_ONLY_DONE = {"outcome": "done"}
_DRAIN_NOTICE = re.compile(r'\{"seq":\d+,"notice":"drain"\}')
_STOP_NOTICE = re.compile(r'\{"seq":(\d+),"stop":"(\w+)"\}')
# Every job document is longer than this, and every notice for a job is shorter.
_NOTICE_LENGTH = 64


class Channel:
    """Takes stdin and stdout for itself.

    From then on the program, its C libraries and its subprocesses read nothing from stdin, and
    what they print goes to stderr, which the daemon logs.
    """

    def __init__(self, *, is_cooperative: bool = False) -> None:
        self._input = Input(os.dup(0), is_cooperative=is_cooperative)
        # eventlet replaces `os.fdopen`, with a file in which greenlets would mix their lines.
        self._replies = io.BufferedWriter(io.FileIO(os.dup(1), "w"))
        self._stops: Stops | None = None
        self._has_drain_notice = False
        self._reads_between_jobs = False
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def ask_for_notices(self, *, stop: bool) -> None:
        """Call this once, before `read`. With `stop`, a notice takes the place of TERM."""
        self._stops = Stops(self.send) if stop else None
        self.command("notices", ["drain", "stop"] if stop else ["drain"])

    def serve(self, handle: Handle, take_notice: TakeNotice | None = None) -> None:
        """Reads and runs one job at a time in this thread, until stdin closes."""
        self._reads_between_jobs = True
        self.ask_for_notices(stop=False)
        self.read(partial(self.run, handle), take_notice)

    def read(self, take_job: Callable[[Job], None], take_notice: TakeNotice | None = None) -> None:
        """Passes on each line until stdin closes."""
        stops = self._stops
        while line := self._input.next_line():
            if len(line) < _NOTICE_LENGTH and (name := self._act_on_notice(line)):
                if take_notice:
                    take_notice(name, "")
                continue
            if take_notice and not line.startswith('{"seq"'):
                name, _, value = line.removeprefix('{"').removesuffix("}\n").partition('":')
                take_notice(name, value)
                continue
            try:
                job = read_call(line)
            except (ValueError, RecursionError) as error:
                self._refuse(line, error)
                continue
            attach(job, self, stops.add(seq_of(job)) if stops else None)
            take_job(job)

    def _act_on_notice(self, line: str) -> str | None:
        """Returns the notice's name, or None if the line is no notice for a job."""
        if _DRAIN_NOTICE.match(line):
            self._has_drain_notice = True
            return "drain"
        if self._stops and (notice := _STOP_NOTICE.match(line)):
            self._stops.on_notice(int(notice[1]), cast(StopReason, notice[2]))
            return "stop"
        return None

    def is_draining(self) -> bool:
        if self._reads_between_jobs and not self._has_drain_notice:
            for line in self._input.look_ahead():
                if len(line) < _NOTICE_LENGTH:
                    self._act_on_notice(line.decode())
        return self._has_drain_notice

    def begin(self, job: Job) -> bool:
        """Returns False for a job that was stopped while it waited, and so must not run."""
        stop = stop_of(job)
        return self._stops is None or stop is None or self._stops.begin(stop)

    def run(self, handle: Handle, job: Job) -> None:
        if self._stops and not self.begin(job):
            return
        token = running.set(job)
        try:
            reply = handle(job)
        except (Exception, Stopped):
            reply = failure("retry", traceback.format_exc())
        finally:
            running.reset(token)
        if reply is not None:
            self.reply(job, reply)

    def set_timeout(self, job: Job, seconds: float, is_final: bool = False) -> None:
        """Replaces the job's timeout. A job that passes a final one is not retried."""
        self.command("set_timeout", {"seq": seq_of(job), "seconds": seconds, "final": is_final})

    def command(self, name: str, value: object) -> None:
        self.send(json.dumps({name: value}, default=str) + "\n")

    def reply(self, job: Job, reply: Reply) -> None:
        if self._stops:
            self._stops.remove(seq_of(job))
        if (claim := claim_of(job)) and claim.error:
            # The daemon makes a `done` with no commit a dead letter that is replayed only by force.
            print(f"{job.name} {job.id}: {claim.error}", file=sys.stderr, flush=True)
            reply = _ONLY_DONE
        try:
            self._write(seq_of(job), reply)
        except (TypeError, ValueError, RecursionError) as error:
            self._write(seq_of(job), failure("retry", f"the reply cannot be JSON: {error}"))

    def _refuse(self, line: str, error: Exception) -> None:
        """Python bounds the digits of an integer and the depth of a value, and JSON does not."""
        if not (start := re.match(r'\{"seq":(\d+),', line)):
            sys.exit("this is a handler for `leasehold run`, but its stdin holds no job document")
        self._write(int(start[1]), failure("reject", f"Python cannot read the job: {error}"))

    def _write(self, seq: int, reply: Reply) -> None:
        # The commonest reply, for which the encoder would cost a tenth of a short job.
        if reply == _ONLY_DONE:
            self.send(f'{{"seq":{seq},"outcome":"done"}}\n')
        else:
            self.send(_encode({"seq": seq, **reply}) + "\n")

    def send(self, text: str) -> None:
        """Writes to what was stdout."""
        # Half a surrogate pair can only be in a JSON string, where this writes it as its escape.
        self._replies.write(text.encode(errors="backslashreplace"))
        self._replies.flush()
