"""The child's end of the `process` protocol: a job on each line in, a reply on each line out."""

import io
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from leasehold._batch import read_call
from leasehold._job import Job, claim_of, running, seq_of
from leasehold._outcomes import failure
from leasehold._outputs import Reply

Handle = Callable[[Job], Reply]

_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
_ONLY_DONE = {"outcome": "done"}


def exit_now(code: int) -> NoReturn:
    """Ends the process from any thread, whatever the others are doing."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


class Channel:
    """Takes stdin and stdout for itself.

    From then on the program, its C libraries and its subprocesses read nothing from stdin, and
    what they print goes to stderr, which the daemon logs.
    """

    def __init__(self) -> None:
        self._jobs = os.fdopen(os.dup(0), "rb")
        self._replies = os.fdopen(os.dup(1), "wb")
        self._reading = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def serve(self, handle: Handle) -> None:
        """Runs jobs in this thread until stdin closes. Several threads may call it."""
        while True:
            with self._reading:
                line = self._jobs.readline().decode()
            if not line:
                return
            try:
                job = read_call(line)
            except (ValueError, RecursionError) as error:
                self._refuse(line, error)
                continue
            token = running.set(job)
            try:
                reply = handle(job)
            except Exception:
                reply = failure("retry", traceback.format_exc())
            finally:
                running.reset(token)
            self.reply(job, reply)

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


def in_threads(count: int, work: Callable[[], None]) -> None:
    """Runs `work` in so many threads, this one included, until all have returned."""

    def guarded() -> None:
        try:
            work()
        except BaseException:
            # The daemon waits for this thread's job for as long as the process lives.
            traceback.print_exc()
            exit_now(1)

    others = [threading.Thread(target=guarded, daemon=True) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    work()
    for thread in others:
        thread.join()
