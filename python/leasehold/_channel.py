"""The child's end of the `process` protocol: a job on each line in, a reply on each line out."""

import io
import json
import os
import re
import select
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from leasehold._batch import read_call
from leasehold._job import Job, claim_of, running, seq_of
from leasehold._outcomes import failure
from leasehold._outputs import Reply

Handle = Callable[[Job], Reply]
# This takes the name of a line that is no job, and its value as JSON text.
TakeNotice = Callable[[str, str], None]

_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
_ONLY_DONE = {"outcome": "done"}


def exit_now(code: int) -> NoReturn:
    """Ends the process from any thread, whatever the others are doing."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


class _CooperativeFile(io.FileIO):
    """Waits for input with `select`, in which gevent and eventlet let other greenlets run."""

    def readinto(self, buffer: Any) -> int | None:
        select.select([self], [], [])
        return super().readinto(buffer)


class Channel:
    """Takes stdin and stdout for itself.

    From then on the program, its C libraries and its subprocesses read nothing from stdin, and
    what they print goes to stderr, which the daemon logs.
    """

    def __init__(self, *, is_cooperative: bool = False) -> None:
        self._jobs = io.BufferedReader(
            (_CooperativeFile if is_cooperative else io.FileIO)(os.dup(0))
        )
        # eventlet replaces `os.fdopen`, with a file in which greenlets would mix their lines.
        self._replies = io.BufferedWriter(io.FileIO(os.dup(1), "w"))
        self._reading = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def serve(self, handle: Handle, take_notice: TakeNotice | None = None) -> None:
        """Runs jobs in this thread until stdin closes. Several threads may call it."""
        self.read(partial(self.run, handle), take_notice)

    def read(self, take_job: Callable[[Job], None], take_notice: TakeNotice | None) -> None:
        """Passes on each line until stdin closes."""
        while True:
            with self._reading:
                line = self._jobs.readline().decode()
            if not line:
                return
            if take_notice and not line.startswith('{"seq"'):
                name, _, value = line.removeprefix('{"').removesuffix("}\n").partition('":')
                take_notice(name, value)
                continue
            try:
                job = read_call(line)
            except (ValueError, RecursionError) as error:
                self._refuse(line, error)
                continue
            take_job(job)

    def run(self, handle: Handle, job: Job) -> None:
        token = running.set(job)
        try:
            reply = handle(job)
        except Exception:
            reply = failure("retry", traceback.format_exc())
        finally:
            running.reset(token)
        self.reply(job, reply)

    def set_timeout(self, job: Job, seconds: float, is_final: bool = False) -> None:
        """Replaces the job's timeout. A job that passes a final one is not retried."""
        self.command("set_timeout", {"seq": seq_of(job), "seconds": seconds, "final": is_final})

    def command(self, name: str, value: object) -> None:
        self.send(json.dumps({name: value}, default=str) + "\n")

    def reply(self, job: Job, reply: Reply) -> None:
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


def exit_on_error(work: Callable[[], None]) -> None:
    """For a thread, as the daemon waits for that thread's job for as long as the process lives."""
    try:
        work()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        exit_now(1)


def in_threads(count: int, work: Callable[[], None]) -> None:
    """Runs `work` in so many threads, this one included, until all have returned."""
    guarded = partial(exit_on_error, work)
    others = [threading.Thread(target=guarded, daemon=True) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
