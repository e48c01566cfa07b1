"""Runs a framework's task in a Django transaction that ends with `leasehold.commit`.

A task may also make that call itself. The transaction then commits where the task expects it to:
at the end of the task's own `atomic` block, or at once if it has none open.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from leasehold import _drivers
from leasehold._async_functions import is_or_wraps_async
from leasehold._claim import CALL, Claim
from leasehold._job import Job, claim_of
from leasehold._outcomes import Outcome

_COMMITTED_BEFORE = "LH001"
_VOID_CLAIM = "LH002"
# The database has no such schema, has no such function, or is a standby.
_NOT_A_JOBS_DATABASE = ("3F000", "42883", "25006")

# For each job's name, the alias of its database in Django's settings; None if it is not there.
_aliases: dict[str, str | None] = {}


def is_configured() -> bool:
    conf = sys.modules.get("django.conf")
    return conf is not None and bool(conf.settings.configured)


def was_overtaken(job: Job, error: Exception) -> bool:
    """Whether the job's own database has refused the commit, in favour of a later run or job."""
    is_refusal = _drivers.sqlstate(error) in (_COMMITTED_BEFORE, _VOID_CLAIM)
    return is_refusal and _aliases.get(job.name) is not None


@dataclass
class TaskOutcome:
    result: object = None
    """This is stored with the commit."""


@contextmanager
def task_transaction(
    job: Job, function: Callable[..., Any], commits_on: tuple[type[BaseException], ...] = ()
) -> Iterator[TaskOutcome]:
    """Surrounds a call of `function`. `commits_on` are the exceptions that mean success."""
    claim, outcome = claim_of(job), TaskOutcome()
    if claim is None or (connection := _connection_to_wrap(job.name, claim, function)) is None:
        yield outcome
        return
    transaction = _TaskTransaction(connection, claim)
    try:
        with claim.refusing_checkpoints(), transaction.watching_the_task():
            yield outcome
    except Outcome:
        # Under Celery, `Defer` and its like count as the `Ignore` that is in `commits_on`.
        raise
    except commits_on:
        transaction.commit(outcome.result)
        raise
    else:
        transaction.commit(outcome.result)
    finally:
        transaction.roll_back()


def _connection_to_wrap(name: str, claim: Claim, function: Callable[..., Any]) -> Any:
    from django.db import connections

    # The queries of a coroutine run in other threads, and so on other connections.
    if is_or_wraps_async(function):
        return None
    alias = _aliases[name] if name in _aliases else _find_alias(name, claim)
    if alias is None or alias in getattr(function, "_non_atomic_requests", ()):
        return None
    # Without autocommit, the app begins and ends its transactions itself.
    return connections[alias] if connections[alias].get_autocommit() else None


def _find_alias(name: str, claim: Claim) -> str | None:
    """The job's database is the one that accepts its claim, in a call that is rolled back."""
    from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction

    errors = {}
    for alias in sorted(connections, key=lambda alias: alias != DEFAULT_DB_ALIAS):
        connection = connections[alias]
        if connection.vendor != "postgresql":
            continue
        try:
            with transaction.atomic(alias):
                _drivers.execute(connection, CALL, claim.text, None)
                transaction.set_rollback(True, alias)
        except Error as error:
            if _drivers.sqlstate(error) not in _NOT_A_JOBS_DATABASE:
                errors[str(alias)] = error
        else:
            return _aliases.setdefault(name, alias)
    if not errors:
        return _aliases.setdefault(name, None)
    # The claim may be void or the job's database down, so the task must not write unprotected.
    if len(errors) > 1:
        raise next(iter(errors.values()))
    return next(iter(errors))


class _TaskTransaction:
    """An `atomic` block around a task, which the task's own code can take over."""

    def __init__(self, connection: Any, claim: Claim) -> None:
        from django.db.transaction import atomic

        self._connection, self._claim = connection, claim
        self._block = atomic(connection.alias)
        # Django allows `atomic(durable=True)` only inside a block that has this mark.
        self._block._from_testcase = True
        self._block.__enter__()
        self._is_open = True
        # This precedes the task's own callbacks, which may raise.
        connection.on_commit(claim.note_commit)

    @contextmanager
    def watching_the_task(self) -> Iterator[None]:
        connection, claim = self._connection, self._claim
        set_autocommit = connection.set_autocommit

        def watch_autocommit(autocommit: bool, *more: Any, **options: Any) -> None:
            if self._is_open and not autocommit and not connection.savepoint_ids:
                # The task will end the transaction itself, with `transaction.commit()`.
                self._is_open = connection.in_atomic_block = False
                connection.atomic_blocks.clear()
            else:
                set_autocommit(autocommit, *more, **options)

        claim.was_read, claim.after_call = False, self._end_after_call
        connection.set_autocommit = watch_autocommit
        try:
            with connection.execute_wrapper(self._watch_statement):
                yield
        finally:
            claim.after_call = None
            del connection.set_autocommit

    def _watch_statement(self, execute: Callable[..., Any], sql: Any, *more: Any) -> Any:
        result = execute(sql, *more)
        if self._claim.was_read and "leasehold.commit" in str(sql).lower():
            self._end_after_call()
        return result

    def _end_after_call(self) -> None:
        if not self._is_open:
            return
        self._is_open, connection = False, self._connection
        if connection.savepoint_ids:
            # The task's outermost block becomes the outermost of all, and so commits at its end.
            del connection.atomic_blocks[0], connection.savepoint_ids[0]
        else:
            self._block.__exit__(None, None, None)

    def commit(self, result: object) -> None:
        if not self._is_open:
            return
        if self._claim.was_read:
            self._call_unless_the_task_has(result)
        else:
            self._claim.call(self._connection, result)
        self._is_open = False
        self._block.__exit__(None, None, None)

    def _call_unless_the_task_has(self, result: object) -> None:
        """The task may have made the call in SQL, on a connection that Django does not know."""
        from django.db import Error, transaction

        try:
            with transaction.atomic(self._connection.alias):
                self._claim.call(self._connection, result)
        except Error as error:
            if _drivers.sqlstate(error) != _COMMITTED_BEFORE:
                raise

    def roll_back(self) -> None:
        if self._is_open:
            self._is_open = False
            self._connection.set_rollback(True)
            self._block.__exit__(None, None, None)
