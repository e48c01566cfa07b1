"""The block that `job.transaction` gives."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any, Self

from leasehold import _drivers
from leasehold._claim import CALL, Claim

# A COMMIT inside the block would put the writes in with no claim. PostgreSQL runs the query of a
# held cursor at COMMIT, and this query fails, so such a COMMIT rolls back. Closing the cursor fails
# in turn if the block's transaction is no longer the open one.
_FORBID_COMMIT = (
    "DECLARE leasehold_job_transaction CURSOR WITH HOLD FOR SELECT "
    "CAST(concat('leasehold: do not commit inside job.transaction, which commits at its end') "
    "AS integer)"
)
_ALLOW_COMMIT = "CLOSE leasehold_job_transaction"


class TransactionBlock(ABC):
    """Makes one object serve both `with` and `async with`."""

    _block: AbstractContextManager[None]
    _async_block: AbstractAsyncContextManager[None]
    result: object = None
    """The job's result, or a batch's list of them, which is stored with the commit."""

    def __enter__(self) -> Self:
        self._block = self._run()
        self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    async def __aenter__(self) -> Self:
        self._async_block = self._run_async()
        await self._async_block.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._async_block.__aexit__(*error)

    @abstractmethod
    def _run(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _run_async(self) -> AbstractAsyncContextManager[None]: ...


class Transaction(TransactionBlock):
    """A transaction that ends with the call of `leasehold.commit`."""

    def __init__(self, claim: Claim, connection: object) -> None:
        self._claim, self._connection = claim, connection

    @contextmanager
    def _run(self) -> Iterator[None]:
        claim, connection = self._claim, self._connection
        calls_before = claim.calls
        with (
            claim.refusing_checkpoints(),
            self._outputs_restored_on_error(),
            _drivers.transaction(connection),
        ):
            _drivers.execute(connection, _FORBID_COMMIT)
            yield
            _drivers.execute(connection, _ALLOW_COMMIT)
            # The block may have ended with `job.commit`.
            if claim.calls == calls_before:
                claim.call(connection, self.result)
        self._note_commit()

    @asynccontextmanager
    async def _run_async(self) -> AsyncIterator[None]:
        from leasehold._connection_turns import turn_on  # This imports asyncio, which is slow.

        # This refuses what is no connection, and sends nothing before it is entered.
        transaction = _drivers.async_transaction(self._connection)
        async with turn_on(self._connection, self._claim):
            with self._claim.refusing_checkpoints(), self._outputs_restored_on_error():
                async with transaction as execute:
                    await execute(_FORBID_COMMIT)
                    yield
                    await execute(_ALLOW_COMMIT)
                    await execute(CALL, *self._claim.arguments(self.result))
                    self._claim.note_call()
            self._note_commit()

    def _note_commit(self) -> None:
        # Inside a transaction of the user's, the block was only a savepoint.
        if not _drivers.has_begun_transaction(self._connection):
            self._claim.note_commit()

    @contextmanager
    def _outputs_restored_on_error(self) -> Iterator[None]:
        """Lets a function run its block again, and send each message exactly once."""
        restore = self._claim.outputs.save()
        try:
            yield
        except BaseException:
            restore()
            raise
