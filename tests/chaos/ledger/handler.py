"""The ledger's handler: a plain read and then a write, with no row lock and no unique id.

    handler.py URL FOLDER          is a `process` handler
    handler.py URL FOLDER PORT     is an HTTP endpoint

A fault asks for a freeze with a file in FOLDER, named for a point and for whose handler it wants.
The first run to reach that point renames the file, and stands still until it is gone.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psycopg

URL, FOLDER, PORT = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
OWNER = "endpoint" if PORT else str(os.getppid())
# Between the read and the write, so that another run can fall in between.
THINK = 0.02

Json = dict[str, Any]
idle: SimpleQueue[psycopg.Connection[Any]] = SimpleQueue()
stdout_lock = threading.Lock()


def last_read(accounts: list[str]) -> list[int]:
    return [(FOLDER / f"read-{account}").stat().st_mtime_ns for account in accounts]


def may_freeze(point: str, accounts: list[str]) -> None:
    """A stale holder does most harm just after the next one has read, so half of them wake then."""
    frozen = FOLDER / f"frozen-{OWNER}"
    try:
        (FOLDER / f"freeze-{OWNER}-{point}").rename(frozen)
    except FileNotFoundError:
        return
    reads, is_alert = last_read(accounts), frozen.read_text() == "alert"
    while frozen.exists() and not (is_alert and last_read(accounts) != reads):
        time.sleep(0.004)


def transfer(database: psycopg.Connection[Any], call: Json) -> None:
    """`call` is a job or a batch. In a batch, one job in ten fails its first attempt."""
    jobs, began = call.get("jobs", [call]), time.time()
    fails = [job is not call and job["attempt"] == 1 and job["id"][-1] == "0" for job in jobs]
    orders = [job["payload"] for job, has_failed in zip(jobs, fails, strict=True) if not has_failed]
    accounts = sorted({order[side] for order in orders for side in ("from", "to")})
    may_freeze("before", accounts)
    with database.transaction():
        query = "SELECT name, balance FROM accounts WHERE name = ANY (%s)"
        balances = dict(database.execute(query, (accounts,)))
        for account in accounts:
            (FOLDER / f"read-{account}").touch()
        may_freeze("read", accounts)
        time.sleep(jobs[0]["payload"].get("stall", THINK))
        for order in orders:
            balances[order["from"]] -= order["amount"]
            balances[order["to"]] += order["amount"]
            database.execute("INSERT INTO entries VALUES (%s, %s)", (order["id"], began))
        for account in accounts:
            write = "UPDATE accounts SET balance = %s WHERE name = %s"
            database.execute(write, (balances[account], account))
        may_freeze("written", accounts)
        outputs: Json = {"enqueue": [{"job": "receipt", "payload": it["id"]} for it in orders]}
        if any(fails):
            outputs["failed"] = [{"index": at} for at, has_failed in enumerate(fails) if has_failed]
        commit = "SELECT leasehold.commit(%s, %s::jsonb)"
        database.execute(commit, (call["claim"], json.dumps(outputs)))
        may_freeze("committing", accounts)
    may_freeze("after", accounts)


def receipt(database: psycopg.Connection[Any], job: Json) -> None:
    with database.transaction():
        database.execute("INSERT INTO receipts VALUES (%s)", (job["payload"],))
        database.execute("SELECT leasehold.commit(%s)", (job["claim"],))


def handle(job: Json) -> Json:
    if job["job"] == "uncommitted":
        return {"outcome": "done"}
    try:
        try:
            database = idle.get_nowait()
        except Empty:
            database = psycopg.connect(URL, autocommit=True)
        try:
            (receipt if job["job"] == "receipt" else transfer)(database, job)
        finally:
            if not database.closed:
                idle.put(database)
    except psycopg.Error as error:
        with (FOLDER / "refusals").open("a") as refusals:
            refusals.write(f"{error.sqlstate}\n")
        return {"outcome": "retry", "error": str(error)}
    return {"outcome": "done"}


def reply_to(job: Json) -> None:
    reply = json.dumps({"seq": job["seq"], **handle(job)})
    with stdout_lock:
        print(reply, flush=True)


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        reply = handle(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        # The daemon may have given up on it.
        with suppress(OSError):
            self.send_response_only(200 if reply["outcome"] == "done" else 500)
            self.end_headers()


if PORT:
    ThreadingHTTPServer(("127.0.0.1", int(PORT[0])), Endpoint).serve_forever()
with ThreadPoolExecutor(16) as pool:
    for line in sys.stdin:
        pool.submit(reply_to, json.loads(line))
