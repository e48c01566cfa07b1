"""A handler of batches that adds a row for each job, with nothing of its own against duplicates.

In a payload, `rejects` fails that job, `spoils` fails its whole batch, and `events` is a routing
key to which the job's number is published.
"""

import os

import psycopg

import leasehold

database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)


def apply(job):
    order = job.payload
    if "events" in order:
        job.publish("amq.direct", order["events"], order["n"])
    if order.get("spoils"):
        raise ValueError("spoilt")
    if order.get("rejects"):
        return leasehold.Reject("not this one")
    database.execute("INSERT INTO entries (n, key) VALUES (%(n)s, %(key)s)", order)
    return 2 * order["n"]


def work(_):
    batch = leasehold.current()
    with batch.transaction(database) as transaction:
        transaction.result = [apply(job) for job in batch.jobs]


leasehold.serve(work)
