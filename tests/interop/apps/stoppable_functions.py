"""The jobs of `stoppable` for `serve`. The argument says which functions it is given."""

import asyncio
import sqlite3
import sys
import threading
from functools import wraps

import stoppable

import leasehold

# Only the main thread may use this.
tied_to_main_thread = sqlite3.connect(":memory:")
on_one_loop = asyncio.Barrier(1000)
in_eight_threads = threading.Barrier(8)


def plain(payload):
    return stoppable.run(*payload[:2])


async def coroutine(payload):
    return await stoppable.run_async(*payload)


def queries(payload):
    tied_to_main_thread.execute("SELECT 1")
    return plain(payload)


async def queries_async(payload):
    tied_to_main_thread.execute("SELECT 1")
    return await coroutine(payload)


async def meets(payload):
    await on_one_loop.wait()
    assert leasehold.current().payload == payload
    stoppable.note("threads", threading.active_count())


@wraps(meets)
def meets_below_a_decorator(payload):
    return meets(payload)


async def blocks_until_all_meet(payload):
    in_eight_threads.wait(25)


work, brief, threads = {
    "plain": (plain, plain, 1),
    "threads": (plain, plain, 210),
    "coroutines": (coroutine, coroutine, 1),
    "coroutines in threads": (coroutine, coroutine, 210),
    "meeting": (meets, meets, 1),
    "decorated meeting": (meets_below_a_decorator, meets_below_a_decorator, 1),
    "blocking meeting": (blocks_until_all_meet, blocks_until_all_meet, 8),
    "tied plain": (queries, queries, 1),
    "tied async": (queries_async, queries_async, 1),
    "tied lambda": (lambda payload: queries_async(payload), queries, 1),
    "tied both": (queries_async, queries, 1),
    "mixed": (queries, coroutine, 1),
}[sys.argv[1]]
leasehold.serve({"work": work, "brief": brief}, threads=threads)
