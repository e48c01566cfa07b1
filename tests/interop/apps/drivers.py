"""Functions that charge an account through each PostgreSQL library, with and without autocommit."""

import os
from contextlib import suppress

import asyncpg
import django
import psycopg
import psycopg2
import sqlalchemy
from django.conf import settings
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

import leasehold

URL = os.environ["APP_DATABASE"]
CHARGE = "UPDATE accounts SET balance = balance - 100"
ADDRESS = sqlalchemy.make_url(URL)
POSTGRES = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": ADDRESS.database,
    "USER": ADDRESS.username,
    "HOST": ADDRESS.host,
    "PORT": ADDRESS.port,
}
settings.configure(DATABASES={"default": POSTGRES, "manual": POSTGRES | {"AUTOCOMMIT": False}})
django.setup()
# Connections are kept, so a job would meet whatever an earlier one has left open.
connections = {}


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    name: orm.Mapped[str] = orm.mapped_column(primary_key=True)
    balance: orm.Mapped[int]


def connect(driver, autocommit):
    match driver.split():
        case ["psycopg"]:
            return psycopg.connect(URL, autocommit=autocommit)
        case ["psycopg2"]:
            connection = psycopg2.connect(URL)
            connection.autocommit = autocommit
            return connection
        case ["django"]:
            return django.db.connection if autocommit else django.db.connections["manual"]
        case [kind, dialect]:
            engine = sqlalchemy.create_engine(**engine_options(dialect, autocommit))
            if kind == "scoped":
                return orm.scoped_session(orm.sessionmaker(engine))
            return orm.Session(engine) if kind == "session" else engine.connect()


async def connect_async(driver, autocommit):
    match driver.split():
        case ["psycopg"]:
            return await psycopg.AsyncConnection.connect(URL, autocommit=autocommit)
        case ["asyncpg"]:
            return await (await asyncpg.create_pool(URL, min_size=1, max_size=1)).acquire()
        case [kind, dialect]:
            engine = sqlalchemy_asyncio.create_async_engine(**engine_options(dialect, autocommit))
            if kind == "session":
                return sqlalchemy_asyncio.AsyncSession(engine)
            return await engine.connect()


def engine_options(dialect, autocommit):
    level = "AUTOCOMMIT" if autocommit else "READ COMMITTED"
    return {"url": ADDRESS.set(drivername=f"postgresql+{dialect}"), "isolation_level": level}


def kept(order):
    key = "sync", order["driver"], order["autocommit"]
    if key not in connections:
        connections[key] = connect(*key[1:])
    return connections[key]


async def kept_async(order):
    key = "async", order["driver"], order["autocommit"]
    if key not in connections:
        connections[key] = await connect_async(*key[1:])
    return connections[key]


def execute(connection, order, statement):
    if " " in order["driver"]:
        return connection.execute(sqlalchemy.text(statement))
    if hasattr(connection, "execute"):
        return connection.execute(statement)
    return connection.cursor().execute(statement)


def finish(job, transaction, order):
    """The first attempt fails after its write, and the second loses its claim."""
    job.enqueue("receipt", order["driver"])
    transaction.result = {"attempt": job.attempt}
    if job.attempt == 1:
        raise ValueError("the first attempt fails")
    if job.attempt == 2 and not os.path.exists(job.idempotency_key):
        os.mkdir(job.idempotency_key)
        with psycopg.connect(os.environ["APP_DATABASE_OWNER"]) as owner:
            owner.execute("DELETE FROM leasehold.claims WHERE name = %s", [job.name])


def charge(order):
    job, connection = leasehold.current(), kept(order)
    with job.transaction(connection) as transaction:
        if isinstance(connection, orm.Session):
            connection.get(Account, "ada").balance -= 100
        else:
            execute(connection, order, CHARGE)
        finish(job, transaction, order)


async def charge_async(order):
    job, connection = leasehold.current(), await kept_async(order)
    async with job.transaction(connection) as transaction:
        if isinstance(connection, sqlalchemy_asyncio.AsyncSession):
            (await connection.get(Account, "ada")).balance -= 100
        else:
            await execute(connection, order, CHARGE)
        finish(job, transaction, order)


def checkpoints_in_its_block(order):
    job = leasehold.current()
    job.save_checkpoint("before")
    with job.transaction(kept(order)):
        job.save_checkpoint("inside")


async def defers_from_its_block(order):
    async with leasehold.current().transaction(await kept_async(order)):
        raise leasehold.Defer(0, checkpoint="inside")


def commits_early(order):
    connection = kept(order)
    with leasehold.current().transaction(connection):
        execute(connection, order, CHARGE)
        connection.commit()


def runs_its_block_twice(order):
    job, connection = leasehold.current(), kept(order)
    job.enqueue("receipt", "before the block")
    # The server's clock is read first, as a transaction may be open already.
    execute(connection, order, "SELECT now()")
    for statement in ("SELECT 1 / 0", CHARGE):
        with suppress(psycopg.errors.DivisionByZero), job.transaction(connection):
            job.enqueue("receipt", "in the block")
            execute(connection, order, statement)


def commits_by_hand(order):
    connection = kept(order)
    execute(connection, order, CHARGE)
    cursor = connection.cursor() if order["driver"] in ("psycopg2", "django") else connection
    try:
        leasehold.current().commit(cursor)
    except Exception as error:
        raise leasehold.Retry("try again") from error
    connection.commit()


async def commits_by_hand_async(order):
    connection = await kept_async(order)
    await execute(connection, order, CHARGE)
    leasehold.current().commit(connection)


def only_commits(order):
    """No statement precedes the call, so the driver has not sent its BEGIN yet."""
    with kept(order) as connection:
        leasehold.current().commit(connection.cursor(), "committed")


def receipt(text):
    with open("receipts.notes", "a") as file:
        file.write(f"{text}\n")


leasehold.serve(
    charge,
    charge_async,
    checkpoints_in_its_block,
    defers_from_its_block,
    commits_early,
    runs_its_block_twice,
    commits_by_hand,
    commits_by_hand_async,
    only_commits,
    receipt,
)
