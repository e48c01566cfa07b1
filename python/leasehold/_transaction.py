"""The block that `job.transaction` gives."""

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


class Transaction:
    """A transaction that ends with the call of `leasehold.commit`."""

    _block: AbstractContextManager[None]
    _async_block: AbstractAsyncContextManager[None]

    def __init__(self, claim: Claim, connection: object) -> None:
        self.result: object = None
        """The job's result, or a batch's list of them, which is stored with the commit."""
        self._claim, self._connection = claim, connection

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

    @contextmanager
    def _run(self) -> Iterator[None]:
        claim, connection = self._claim, self._connection
        calls_before = claim.calls
        with self._outputs_restored_on_error(), _drivers.transaction(connection):
            _drivers.execute(connection, _FORBID_COMMIT)
            yield
            _drivers.execute(connection, _ALLOW_COMMIT)
            # The block may have ended with `job.commit`.
            if claim.calls == calls_before:
                claim.call(connection, self.result)

    @asynccontextmanager
    async def _run_async(self) -> AsyncIterator[None]:
        with self._outputs_restored_on_error():
            async with _drivers.async_transaction(self._connection) as execute:
                await execute(_FORBID_COMMIT)
                yield
                await execute(_ALLOW_COMMIT)
                await execute(CALL, *self._claim.arguments(self.result))
                self._claim.note_call()

    @contextmanager
    def _outputs_restored_on_error(self) -> Iterator[None]:
        """Lets a function run its block again, and send each message exactly once."""
        restore = self._claim.outputs.save()
        try:
            yield
        except BaseException:
            restore()
            raise
