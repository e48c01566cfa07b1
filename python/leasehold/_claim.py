"""A job's right to commit in PostgreSQL, and the call of `leasehold.commit` that uses it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from leasehold import _drivers
from leasehold._outcomes import CheckpointError, Outcome
from leasehold._outputs import Outputs

# The outputs go as text, so that no JSON codec of the user's encodes them a second time.
CALL = "SELECT leasehold.commit(%s, CAST(%s AS text))"

_NO_TRANSACTION = (
    "job.commit was called outside a transaction, as under autocommit. "
    "Do the job's work inside `with job.transaction(connection)`."
)
_ASYNCHRONOUS = (
    "job.commit cannot wait for an asynchronous connection. "
    "Do the job's work inside `async with job.transaction(connection)`."
)


class CommitError(Exception):
    """`job.commit` was called where it protects nothing.

    The job is not run again, even if this is caught, because its writes may be in the database.
    """


class Claim:
    def __init__(self, text: str, outputs: Outputs) -> None:
        self.text = text
        self.outputs = outputs
        self.calls = 0
        # The result of the latest call, and whether that call's transaction is known to be in.
        self.result: object = None
        self.has_committed = False
        self.error: CommitError | None = None
        # Code that has read the claim's text may make the call in SQL of its own.
        self.was_read = False
        self.after_call: Callable[[], None] | None = None
        self.is_in_transaction = False

    @contextmanager
    def refusing_checkpoints(self) -> Iterator[None]:
        """Surrounds a transaction, whose writes a checkpoint would outlive if it rolled back."""
        outer, self.is_in_transaction = self.is_in_transaction, True
        try:
            yield
        except Outcome as outcome:
            if outcome.checkpoint is not None:
                raise CheckpointError.in_transaction() from outcome
            raise
        finally:
            self.is_in_transaction = outer

    def commit(self, cursor: Any, result: object) -> None:
        """Makes the call in a transaction that the user's code has opened."""
        if _drivers.is_async(cursor):
            self._fail(_ASYNCHRONOUS)
        elif self.error is None and not _drivers.is_in_transaction(cursor):
            self._fail(_NO_TRANSACTION)
        self.call(cursor, result)

    def call(self, connection: Any, result: object) -> None:
        _drivers.execute(connection, CALL, *self.arguments(result))
        self.note_call()

    def arguments(self, result: object) -> tuple[str, str | None]:
        self.raise_earlier_error()
        self.result = result
        fields = self.outputs.as_fields(result)
        return self.text, json.dumps(fields, allow_nan=False) if fields else None

    def note_call(self) -> None:
        self.calls += 1
        # The database has the outputs now, so the reply must not repeat them.
        self.outputs.clear()
        if self.after_call:
            self.after_call()

    def note_commit(self) -> None:
        self.has_committed = self.calls > 0

    def raise_earlier_error(self) -> None:
        if self.error:
            raise self.error

    def _fail(self, why: str) -> None:
        self.error = CommitError(f"{why} Its writes may be in the database, so it is not retried.")
        raise self.error
