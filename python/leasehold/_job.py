"""One run of a job: what the daemon said about it, and what it will commit."""

import base64
import json
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

from leasehold import _other_workers
from leasehold._claim import Claim
from leasehold._durations import Duration, as_written
from leasehold._outcomes import CheckpointError, Defer, Outcome, failure, reply_to_error
from leasehold._outputs import Outputs, Reply
from leasehold._progress import encode_checkpoint, encode_progress
from leasehold._state import State
from leasehold._stops import Stop, StopReason
from leasehold._tasks import as_follow_ups
from leasehold._transaction import Transaction

_PAYLOAD = '"payload":'
_decoder = json.JSONDecoder()


class Keys(NamedTuple):
    write: list[str]
    read: list[str]


class Child(NamedTuple):
    """How one child of a fan-in has ended."""

    job: str | None
    id: str
    outcome: str
    """One of done, dead, cancelled and superseded."""
    result: Any
    error: str | None


class Daemon(Protocol):
    """What a running job needs of its process's channel."""

    def send(self, text: str) -> None: ...

    def is_draining(self) -> bool: ...


class Job:
    """A job document, and the changes that are committed if the job succeeds."""

    __slots__ = (
        "_checkpoint",
        "_claim",
        "_daemon",
        "_document",
        "_line",
        "_outputs",
        "_state",
        "_stop",
    )

    # `attach` sets these two before the job runs.
    _daemon: Daemon
    _stop: Stop | None

    def __init__(
        self, line: str, document: dict[str, Any] | None = None, outputs: Outputs | None = None
    ) -> None:
        self._line = line
        self._document: dict[str, Any] = document or _decoder.raw_decode(line)[0]
        self._state: State | None = None
        # The JSON of the last checkpoint that this run has saved.
        self._checkpoint: str | None = None
        self._outputs = outputs or Outputs()
        claim = self._document.get("claim")
        self._claim = None if claim is None else Claim(claim, self._outputs)

    @property
    def name(self) -> str:
        """The job's name in the config."""
        return str(self._document["job"])

    @property
    def id(self) -> str:
        """The same on every attempt."""
        return str(self._document["id"])

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt, and for no other job."""
        return str(self._document["idempotency_key"])

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return int(self._document["attempt"])

    @property
    def deferred(self) -> int:
        """How often the handler has deferred it."""
        return int(self._document.get("deferred", 0))

    @property
    def ordered(self) -> bool:
        """Whether it has a place in an ordered queue, so later jobs on its keys wait for it."""
        return bool(self._document.get("ordered"))

    @property
    def fence(self) -> int | None:
        """The fencing token; None for a job with no keys."""
        fence: int | None = self._document["fence"]
        return fence

    @property
    def claim(self) -> str | None:
        """For a job with a database: what its transaction gives to `leasehold.commit`."""
        if self._claim is None:
            return None
        self._claim.was_read = True
        return self._claim.text

    @property
    def keys(self) -> Keys:
        """The keys that the job holds."""
        keys = self._document["keys"]
        return Keys(keys["write"], keys["read"])

    @property
    def state(self) -> dict[str, Any]:
        """The value of each key, None where unset. Changes to write keys are committed."""
        return self._tracked_state().values

    def _tracked_state(self) -> State:
        if self._state is None:
            self._state = State(self._document["state"])
        return self._state

    def expire(self, key: str, after: Duration) -> None:
        """Has a write key's state deleted this long after the commit, or with "never" kept.

        It replaces the config's `state_expiry`, and also renews a value that has not changed.
        """
        if key not in self.keys.write:
            raise ValueError(f"{key!r} is not among the job's write keys: {self.keys.write}")
        self._tracked_state().expiries[key] = as_written(after)

    @property
    def checkpoint(self) -> Any:
        """The last checkpoint that this run or an earlier one has saved, or None."""
        if self._checkpoint is None:
            return self._document.get("checkpoint")
        return json.loads(self._checkpoint)

    def save_checkpoint(self, value: object) -> None:
        """Saves any JSON but None, which a later run of this job finds in `checkpoint`.

        It raises `CheckpointError` if the job has changes that are not committed, as a later run
        would skip them. In a job that has been stopped it saves the value, and raises `Stopped`.
        """
        self._check_nothing_is_uncommitted()
        self._checkpoint = encode_checkpoint(value)
        self._report("checkpoint", self._checkpoint)

    def report_progress(
        self, done: float | None = None, total: float | None = None, note: str | None = None
    ) -> None:
        """Shows the operator how far the job is. In a stopped job it raises `Stopped`."""
        self._report("progress", encode_progress(done, total, note))

    @property
    def is_draining(self) -> bool:
        """Whether the replica is shutting down. A long job should then raise `Defer(0)`."""
        return self._daemon.is_draining()

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the daemon has stopped this job, or None while it may go on."""
        return self._stop.reason if self._stop else None

    def _report(self, name: str, value: str) -> None:
        # Each line is written at once, so none is lost if the job then blocks or its process dies.
        self._daemon.send(f'{{"seq":{seq_of(self)},"{name}":{value}}}\n')
        if self._stop:
            self._stop.raise_if_stopped()

    def _check_nothing_is_uncommitted(self) -> None:
        if self._state and self._state.is_changed():
            raise CheckpointError.after("has changed its state")
        if self._outputs.as_fields(None):
            raise CheckpointError.after("has called enqueue, publish or then")
        if self._claim and self._claim.is_in_transaction:
            raise CheckpointError.in_transaction()

    @property
    def payload(self) -> Any:
        """The body, if it is JSON; otherwise None."""
        return self._document["payload"]

    @property
    def body(self) -> bytes:
        """The body: its bytes if it is not JSON, and otherwise its text, with every digit."""
        if (encoded := self._document.get("body_base64")) is not None:
            return base64.b64decode(encoded)
        # No object precedes the payload, and a quote inside a string would be escaped.
        start = self._line.index(_PAYLOAD) + len(_PAYLOAD)
        return self._line[start : _decoder.raw_decode(self._line, start)[1]].encode()

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self._document["headers"]
        return headers

    @property
    def properties(self) -> dict[str, Any]:
        properties: dict[str, Any] = self._document["properties"]
        return properties

    @property
    def queue(self) -> str:
        return str(self._document["queue"])

    @property
    def routing_key(self) -> str:
        return str(self._document["routing_key"])

    @property
    def traceparent(self) -> str | None:
        """The W3C trace context, if there is one."""
        return self._document.get("traceparent")

    @property
    def children(self) -> list[Child]:
        """For a job that was named in `then`: how its parent's follow-ups have ended, in order."""
        children = self._document.get("children", [])
        return [Child(*(child.get(name) for name in Child._fields)) for child in children]

    @property
    def jobs(self) -> "list[Job]":
        """The jobs of this call: those of a batch, or else just this one."""
        return [self]

    def then(self, job: str, payload: object = None, *, id: str | None = None) -> None:
        """Sets the job that runs once all follow-ups have ended, in whatever way."""
        self._outputs.then = {"job": job, "payload": payload, "id": id}

    def enqueue(
        self,
        job: object,
        payload: object = None,
        *,
        delay: Duration | None = None,
        id: str | None = None,
        headers: dict[str, Any] | None = None,
    ) -> None:
        """Adds a follow-up job, which is published once this one is committed.

        `job` is a job's name, or else a Celery signature or a Dramatiq message, which has its own
        payload.
        """
        if isinstance(job, str):
            follow_ups = [{"job": job, "payload": payload, "id": id, "headers": headers}]
        else:
            follow_ups = as_follow_ups(job, payload, id, headers)
        self._outputs.follow_ups += (each | {"delay": as_written(delay)} for each in follow_ups)

    def publish(
        self,
        exchange: str,
        routing_key: str,
        payload: object,
        *,
        headers: dict[str, str | float | bool] | None = None,
    ) -> None:
        """Adds a message for an exchange in `publish_to`, which is sent once this is committed."""
        self._outputs.published.append(
            {
                "exchange": exchange,
                "routing_key": routing_key,
                "payload": payload,
                "headers": headers,
            }
        )

    def transaction(self, connection: object) -> Transaction:
        """For a job with a database: a `with` or `async with` block that takes effect exactly once.

        The block is one transaction, whatever the connection's autocommit setting. At its end it
        stores its `result` and all that `enqueue`, `then` and `publish` have added, and commits.
        It rolls back on an error, and if this run may no longer commit. For a batch, `result` is a
        list with an entry for each job, and an exception in it fails only that job.

        `connection` is one of psycopg 2 or 3, asyncpg, SQLAlchemy or Django, or a SQLAlchemy
        session.
        """
        return Transaction(self._required_claim(), connection)

    def commit(self, cursor: object, result: object = None) -> None:
        """For a transaction that you open and commit yourself: call it last, inside that one.

        It stores the result and all that `enqueue`, `then` and `publish` have added, and raises
        unless this run may commit. `cursor` is a cursor, or a connection as for `transaction`.
        Outside a transaction, or with an asynchronous connection, it raises `CommitError`.
        """
        self._required_claim().commit(cursor, result)

    def _required_claim(self) -> Claim:
        if self._claim is None:
            raise LookupError(f"the job {self.name} has no `database` in the config")
        return self._claim

    def __repr__(self) -> str:
        return f"<leasehold.Job {self.name} {self.id!r}>"


def done(job: Job, result: object = None) -> Reply:
    """The reply that commits what the job has changed."""
    reply: Reply = {"outcome": "done", **job._outputs.as_fields(result)}
    if (state := job._state) is not None:
        reply["state"] = state.changes()
        if state.expiries:
            reply["state_expiry"] = state.expiries
    return reply


def done_unless_stopped(job: Job, result: object) -> Reply:
    """A function that returns after its job was stopped may have left its work early."""
    if job._stop and must_end_as_stopped(job):
        job._stop.raise_if_stopped()
    return done(job, result)


def reply_to_outcome(job: Job, outcome: Outcome) -> Reply:
    """The reply for an exception with which the job's own code has said how the run ends."""
    reply = reply_to_error(outcome)
    if outcome.checkpoint is not None:
        try:
            job._check_nothing_is_uncommitted()
        except CheckpointError as error:
            return failure("retry", error)
        reply["checkpoint"] = outcome.checkpoint
    elif isinstance(outcome, Defer) and job._state and (changes := job._state.changes()):
        # The daemon fails such a reply, so that the changes are not dropped in silence.
        reply["state"] = changes
    return reply


def attach(job: Job, daemon: Daemon, stop: Stop | None) -> None:
    """`stop` is None in a process whose jobs are stopped by a signal."""
    job._daemon, job._stop = daemon, stop


def stop_of(job: Job) -> Stop | None:
    return job._stop


def must_end_as_stopped(job: Job) -> bool:
    """Whether a framework must not act on how a task has ended, as its job was stopped before.

    A thread may run on to its end. It would then store a result and send the next step of a job
    that is cancelled, or that runs again. A job that has made its call in the database goes on.
    """
    return job.stop_reason is not None and not (job._claim and job._claim.calls)


def defers_retries(job: Job) -> bool:
    """Whether a framework's retry must defer this job, and not become a new message.

    A job with a database is done only once it has committed, so it would end as a dead letter.
    On an ordered queue a new message would go to the back, and later jobs would pass it.
    """
    return job._claim is not None or job.ordered


def claim_of(job: Job) -> Claim | None:
    return job._claim


def document_of(job: Job) -> dict[str, Any]:
    return job._document


def mentions(job: Job, text: str) -> bool:
    """Whether the text stands anywhere in the job's document."""
    return text in job._line


def seq_of(job: Job) -> int:
    return int(job._document["seq"])


running: ContextVar[Job] = ContextVar("leasehold job")


def current() -> Job:
    """The job that is running. Raises LookupError outside one.

    A task under Celery's or Dramatiq's own worker gets a stand-in that counts as false. It has
    `commit`, `transaction`, `enqueue` and what a long job uses. All else raises LookupError.
    """
    try:
        return running.get()
    except LookupError:
        if _other_workers.is_running_a_task():
            return cast(Job, _other_workers.JobOfOtherWorker())
        raise LookupError("leasehold is not running a job in this thread") from None
