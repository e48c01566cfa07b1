"""A Dramatiq actor whose job has a database."""

import os

import psycopg
from actors import actor, broker, note
from dramatiq.middleware import CurrentMessage

import leasehold

broker.add_middleware(CurrentMessage())


@actor
def book(failures):
    message = CurrentMessage.get_current_message()
    retries = message.options.get("retries", 0) if message else 0
    note("tries", retries)
    if retries < failures:
        raise ValueError("not yet")
    with psycopg.connect(os.environ["APP_DATABASE"]) as db:
        leasehold.current().commit(db)
