"""Coroutines that all use one connection, which the first of them opens."""

import asyncio
import os
from functools import cache

import asyncpg
import psycopg

import leasehold


@cache
def connecting(driver):
    connect = asyncpg.connect if driver == "asyncpg" else psycopg.AsyncConnection.connect
    return asyncio.ensure_future(connect(os.environ["APP_DATABASE"]))


async def work(driver):
    connection = await connecting(driver)
    async with leasehold.current().transaction(connection):
        await connection.execute("UPDATE accounts SET balance = balance + 1")
        await connection.execute("SELECT pg_sleep(0.01)")


leasehold.serve(work)
