"""Statements and transactions on the connections of each PostgreSQL library.

The package depends on none of these libraries, so it knows a connection by its class's module.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial
from typing import Any

AsyncExecute = Callable[..., Awaitable[Any]]
"""Runs a statement that has `%s` for each further argument."""

_LIBRARIES = ("sqlalchemy", "django", "asyncpg", "psycopg", "psycopg2")
# libpq's status of a connection with no open transaction.
_IDLE = 0
_NO_ACTIVE_TRANSACTION = "25P01"


def _library(connection: object) -> str | None:
    packages = {each.__module__.partition(".")[0] for each in connection.__class__.__mro__}
    return next((name for name in _LIBRARIES if name in packages), None)


def is_async(connection: Any) -> bool:
    import inspect  # It would slow the start of a handler that has no database.

    execute = getattr(connection, "execute", None)
    return _library(connection) == "asyncpg" or inspect.iscoroutinefunction(execute)


def sqlstate(error: BaseException | None) -> str | None:
    """PostgreSQL's code for an error. Django and SQLAlchemy keep the driver's as the cause."""
    while error is not None:
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(code)
        error = error.__cause__
    return None


def execute(target: Any, statement: str, *values: object) -> None:
    """Runs a statement on a cursor, a connection or a session that is not asynchronous."""
    if _library(target) == "sqlalchemy":
        from sqlalchemy import text

        # The changes that a session has only noted so far must come before our statement.
        if hasattr(target, "flush"):
            target.flush()
        named = {f"value{index}": value for index, value in enumerate(values)}
        target.execute(text(statement % tuple(f":{name}" for name in named)), named)
    elif hasattr(target, "execute"):
        target.execute(statement, values)
    else:
        with target.cursor() as cursor:
            cursor.execute(statement, values)


async def execute_async(target: Any, statement: str, *values: object) -> None:
    """As `execute`, on a connection or a session that is asynchronous."""
    library = _library(target)
    if library == "sqlalchemy":
        await _run_sync_of(target)(execute, statement, *values)
    elif library == "asyncpg":
        numbered = tuple(f"${index + 1}" for index in range(len(values)))
        await target.execute(statement % numbered, *values)
    else:
        await target.execute(statement, values)


def _run_sync_of(target: Any) -> Any:
    # SQLAlchemy's `async_scoped_session` gives its current session when it is called.
    return (target() if callable(target) else target).run_sync


def is_in_transaction(target: Any) -> bool:
    """Whether the next statement would run inside a transaction."""
    if _library(target) != "sqlalchemy":
        info = getattr(getattr(target, "connection", target), "info", None)
        if getattr(info, "transaction_status", _IDLE) != _IDLE:
            return True
    # Drivers send BEGIN only with a transaction's first statement, so the server has to be asked.
    try:
        execute(target, "DECLARE leasehold_probe CURSOR FOR SELECT 1")
    except Exception as error:
        if _NO_ACTIVE_TRANSACTION in (sqlstate(error) or str(error)):
            return False
        raise
    return True


def has_begun_transaction(connection: Any) -> bool:
    """Whether the driver says that a transaction is open. The server is not asked."""
    match _library(connection):
        case "django":
            return bool(connection.in_atomic_block)
        case "asyncpg":
            return bool(connection.is_in_transaction())
        case "sqlalchemy":
            # The block has called its `commit`, which ends the outermost transaction.
            return False
    return bool(connection.info.transaction_status != _IDLE)


def transaction(connection: Any) -> AbstractContextManager[object]:
    """Begins a transaction, or continues the one that the driver has begun by itself."""
    if is_async(connection):
        raise TypeError("this connection is asynchronous; write `async with job.transaction(…)`")
    library = _library(connection)
    if library is None or not hasattr(connection, "commit"):
        raise _unsupported(connection)
    if library == "sqlalchemy":
        return _sqlalchemy_transaction(connection)
    if library == "django":
        return _django_transaction(connection)
    if library == "psycopg2":
        # Since psycopg 2.9, a connection's own block is a transaction under autocommit too.
        return connection  # type: ignore[no-any-return]
    return connection.transaction() if connection.autocommit else _commit_or_roll_back(connection)


def async_transaction(connection: Any) -> AbstractAsyncContextManager[AsyncExecute]:
    """As `transaction`, and it gives the function that runs a statement in the transaction."""
    library = _library(connection)
    if library is not None and not is_async(connection):
        raise TypeError("this connection is not asynchronous; write `with job.transaction(…)`")
    if library == "sqlalchemy":
        return _async_sqlalchemy_transaction(connection)
    if library is None or not hasattr(connection, "transaction"):
        raise _unsupported(connection)
    if library == "asyncpg":
        return _asyncpg_transaction(connection)
    return _async_psycopg_transaction(connection)


def _unsupported(connection: object) -> TypeError:
    return TypeError(
        "job.transaction takes one connection of psycopg, asyncpg, SQLAlchemy or Django, or a "
        f"SQLAlchemy session, and not a {type(connection).__name__}"
    )


@contextmanager
def _commit_or_roll_back(connection: Any) -> Iterator[None]:
    try:
        yield
        connection.commit()
    except BaseException:
        # A lost connection cannot roll back, and the first error is the one that says why.
        with suppress(Exception):
            connection.rollback()
        raise


@contextmanager
def _django_transaction(connection: Any) -> Iterator[None]:
    from django.db.transaction import atomic

    if connection.in_atomic_block or connection.get_autocommit():
        with atomic(connection.alias):
            yield
    else:
        # With autocommit off, `atomic` only makes a savepoint.
        with _commit_or_roll_back(connection), atomic(connection.alias):
            yield


@contextmanager
def _sqlalchemy_transaction(target: Any) -> Iterator[None]:
    with _commit_or_roll_back(target):
        connection = target.connection() if hasattr(target, "flush") else target
        driver, dialect = connection.connection.dbapi_connection, connection.dialect
        if not driver.autocommit:
            yield
            return
        # At the isolation level AUTOCOMMIT, SQLAlchemy leaves the driver in autocommit. That is
        # restored before a session's own commit, which returns the connection to the pool.
        dialect.set_isolation_level(driver, dialect.default_isolation_level)
        try:
            with _commit_or_roll_back(driver):
                yield
        finally:
            with suppress(Exception):
                dialect.set_isolation_level(driver, "AUTOCOMMIT")


@asynccontextmanager
async def _async_sqlalchemy_transaction(target: Any) -> AsyncIterator[AsyncExecute]:
    run = _run_sync_of(target)
    block = await run(_sqlalchemy_transaction)
    await run(lambda _: block.__enter__())
    try:
        yield partial(run, execute)
    except BaseException as error:
        details = type(error), error, error.__traceback__
        await run(lambda _: block.__exit__(*details))
        raise
    await run(lambda _: block.__exit__(None, None, None))


@asynccontextmanager
async def _asyncpg_transaction(connection: Any) -> AsyncIterator[AsyncExecute]:
    async with connection.transaction():
        yield partial(execute_async, connection)


@asynccontextmanager
async def _async_psycopg_transaction(connection: Any) -> AsyncIterator[AsyncExecute]:
    execute = partial(execute_async, connection)
    if connection.autocommit:
        async with connection.transaction():
            yield execute
        return
    try:
        yield execute
        await connection.commit()
    except BaseException:
        with suppress(Exception):
            await connection.rollback()
        raise
